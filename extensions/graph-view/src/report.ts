/** The script of a report. */

import { hydratePage } from "./page";

hydratePage(document.body, JSON.parse(document.getElementById("qw-data")!.textContent!));
