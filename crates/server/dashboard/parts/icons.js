// Line icons on a grid of 16.

import { h } from "../dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";
const PATHS = {
  alert: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.01",
  box: "M8 1.5 2.25 4.5v7L8 14.5l5.75-3v-7zM2.25 4.5 8 7.5l5.75-3M8 7.5v7",
  check: `${RING}M5.25 8.25l2 2 3.5-4`,
  clock: `${RING}M8 4.5V8l2.25 1.5`,
  code: "M5 4.5 1.5 8 5 11.5M11 4.5 14.5 8 11 11.5M9 3 7 13",
  compass: `${RING}M10.5 5.5 9.25 9.25 5.5 10.5l1.25-3.75z`,
  contrast: `${RING}v12.5M8 5h5M8 8h6M8 11h5`,
  copy: "M5.5 5.5h8v8h-8zM3.5 10.5h-1v-8h8v1",
  download: "M8 2v8M4.5 7 8 10.5 11.5 7M2.5 13.5h11",
  exit: "M6.5 2.5h-4v11h4M6.5 8H14M11 5l3 3-3 3",
  gauge: "M3.25 13a6.5 6.5 0 1 1 9.5 0zM8 9l2.5-3",
  keyboard: "M1.5 3.5h13v9h-13zM4.5 6.5h.01M8 6.5h.01M11.5 6.5h.01M5 9.75h6",
  layers: "M8 2 1.75 5 8 8l6.25-3zM1.75 8 8 11l6.25-3M1.75 11 8 14l6.25-3",
  list: "M5.5 4H14M5.5 8H14M5.5 12H14M2.25 4h.01M2.25 8h.01M2.25 12h.01",
  link: "M9.5 2.5h4v4M13.5 2.5 7.5 8.5M11.5 9.5v4h-9v-9h4",
  lock: "M3.5 7h9v6.5h-9zM5.25 7V5a2.75 2.75 0 0 1 5.5 0v2",
  memory:
    "M1.5 4h13v6.5h-13zM4 10.5V13M6.7 10.5V13M9.3 10.5V13M12 10.5V13M5 6.5V8M8 6.5V8M11 6.5V8",
  network: "M6 1.75h4v4H6zM1.5 10.25h4v4h-4zM10.5 10.25h4v4h-4zM8 5.75V8M3.5 10.25V8h9v2.25",
  node: "M2 2.5h12V7H2zM2 9h12v4.5H2zM4.5 4.75h.01M4.5 11.25h.01",
  pause: "M5.5 3v10M10.5 3v10",
  play: "M4.5 2.75v10.5L13 8z",
  repeat: "M13.5 8a5.5 5.5 0 1 1-1.75-4L13.5 5.5M13.5 2v3.5H10",
  search: "M7 2.25a4.75 4.75 0 1 0 0 9.5a4.75 4.75 0 1 0 0-9.5M10.5 10.5 14 14",
  trash: "M2.5 4.25h11M6 4V2h4v2M4 4.5l.5 9.5h7l.5-9.5",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
