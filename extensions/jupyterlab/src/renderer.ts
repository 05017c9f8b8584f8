/** The one renderer and its styles, loaded when the first model opens. */
import styles from "../../../workbench/views/static/style.css";

document.head.append(Object.assign(document.createElement("style"), { textContent: styles }));

export { mountPage } from "../../graph-view/src/page";
