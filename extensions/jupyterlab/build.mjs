// Builds labextension/, the prebuilt extension. JupyterLab supplies its own packages at run time, so the build needs
// only the bundler; the other dependencies are for `npm run check`.
import { readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { rspack } from "@rspack/core";

const here = import.meta.dirname;
const out = join(here, "labextension");
const { name, version, description, license, devDependencies } = JSON.parse(await readFile(join(here, "package.json")));
const fromJupyterLab = Object.keys(devDependencies).filter((id) => /^@(jupyterlab|lumino)\//.test(id));

const notebooks = join(here, "../../notebooks");
const [tutorial] = (await readdir(notebooks)).filter((file) => file.endsWith(".ipynb")).sort();

const stats = await promisify(rspack)({
  mode: "production",
  context: here,
  entry: {},
  devtool: false,
  performance: false,
  output: { path: join(out, "static"), filename: "[name].[contenthash].js", publicPath: "auto", clean: true },
  resolve: { extensions: [".ts", ".js"], alias: { "tutorial.ipynb": join(notebooks, tutorial) } },
  module: {
    rules: [
      { test: /\.ts$/, loader: "builtin:swc-loader", options: { jsc: { parser: { syntax: "typescript" }, target: "es2022" } } },
      { test: /\.(css|svg|ipynb)$/, type: "asset/source" },
    ],
  },
  plugins: [
    new rspack.container.ModuleFederationPluginV1({
      name,
      library: { type: "var", name: ["_JUPYTERLAB", name] },
      filename: "remoteEntry.[contenthash].js",
      exposes: { "./extension": "./src/index.ts" },
      shared: Object.fromEntries(fromJupyterLab.map((id) => [id, { import: false, singleton: true, requiredVersion: false }])),
    }),
  ],
});
if (stats.hasErrors()) throw new Error(stats.toString("errors-only"));

const entry = stats.toJson({ assets: true }).assets.find((asset) => asset.name.startsWith("remoteEntry"));
const jupyterlab = { extension: true, _build: { load: `static/${entry.name}`, extension: "./extension" } };
await writeFile(join(out, "package.json"), JSON.stringify({ name, version, description, license, jupyterlab }, null, 2));
