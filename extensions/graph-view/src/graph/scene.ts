/** What Python sends. `workbench/views/graph` makes it. */

export interface SceneNode {
  name: string;
  title: string;
  /** Set for the model's inputs and outputs, which are no layers. */
  end?: "input" | "output";
  /** The node on whose side this one is drawn. */
  host?: number;
}

/** A scope, laid out alone. Its cells are its members, and then the points that edges pass through. */
export interface SceneGroup {
  name: string;
  title: string;
  closed: boolean;
  members: Member[];
  rows: number[];
  /** Cells with one number lie on one vertical line. In a row, numbers rise from left to right. */
  columns: number[];
}

export interface SceneEdge {
  from: number;
  to: number;
  shape: string;
  /** Pairs of a group and a cell in it. The cell STUB says that the edge is too long to draw there. */
  route?: number[];
}

export interface Scene {
  name: string;
  nodes: SceneNode[];
  /** The first is the whole graph. */
  groups: SceneGroup[];
  edges: SceneEdge[];
}

/** A node's number, or the bitwise complement of a group's. */
export type Member = number;
export const STUB = -1;

/** What changes with a recipe. It never moves a node. */
export interface Marks {
  notes: Record<string, string>;
  badges: Record<number, string>;
  owners: Record<string, string>;
  focus: string[];
}

export interface Paint {
  colours: string[];
  nodes: Record<string, number>;
  notes?: Record<string, string>;
  /** If the colours are a scale: a closed group shows its worst node. */
  worstFirst?: string[];
}

/** A layer may be called `constructor`. */
export function own<T>(table: Record<string, T> | undefined, name: string): T | undefined {
  return table && Object.hasOwn(table, name) ? table[name] : undefined;
}

/** Who holds whom. */
export class Tree {
  readonly parent = new Map<Member, Member>();
  readonly docked = new Map<number, number>();
  readonly byName = new Map<string, number>();
  private readonly contents = new Map<Member, number[]>();

  constructor(readonly scene: Scene) {
    scene.groups.forEach((group, index) => group.members.forEach((member) => this.parent.set(member, ~index)));
    scene.nodes.forEach((node, index) => {
      if (node.host !== undefined) this.docked.set(node.host, index);
      if (!node.end) this.byName.set(node.name, index);
    });
  }

  item(member: Member): SceneNode | SceneGroup {
    return member < 0 ? this.scene.groups[~member] : this.scene.nodes[member];
  }

  host(member: Member): Member {
    return member < 0 ? member : (this.scene.nodes[member].host ?? member);
  }

  /** The groups around a member, innermost first, without the whole graph. */
  around(member: Member): Member[] {
    const parent = this.parent.get(this.host(member));
    return parent === undefined || parent === ~0 ? [] : [parent, ...this.around(parent)];
  }

  /** The layers that a member stands for. */
  layers(member: Member): number[] {
    if (member >= 0) return this.scene.nodes[member].end ? [] : [member];
    if (!this.contents.has(member)) {
      const inside = this.scene.groups[~member].members.flatMap((inner) => [inner, this.docked.get(inner) ?? []].flat());
      this.contents.set(member, inside.flatMap((inner) => this.layers(inner)));
    }
    return this.contents.get(member)!;
  }

  /** The name, without what the frame around it already says. */
  label(member: Member): string {
    const { name } = this.item(member);
    const scope = this.item(this.parent.get(member) ?? ~0).name;
    return scope && name.startsWith(scope) && /^[./_](?!\d+$)./.test(name.slice(scope.length)) ? name.slice(scope.length + 1) : name;
  }
}
