// Keyboard shortcuts.

import { h } from "./dom.js";
import { ask } from "./parts/dialog.js";
import { go, linkTo } from "./route.js";

export const SECTIONS = [
  { path: "", name: "Overview", symbol: "gauge", key: "o" },
  { path: "jobs", name: "Jobs", symbol: "list", key: "j", category: "job" },
  { path: "queues", name: "Queues", symbol: "layers", key: "q" },
  { path: "nodes", name: "Bad nodes", symbol: "alert", key: "n" },
  { path: "builds", name: "Builds", symbol: "box", key: "b", category: "build" },
  { path: "services", name: "Ray services", symbol: "network", key: "r", category: "service" },
  { path: "clusters", name: "Ray clusters", symbol: "node", key: "c", category: "cluster" },
];

const KEYS = new Map([
  ["j", ["Next row", () => moveAmongRows(1)]],
  ["k", ["Previous row", () => moveAmongRows(-1)]],
  ["/", ["Search", search]],
  ["t", ["Switch theme", toggleTheme]],
  ["?", ["Show these keys", showKeys]],
]);

export function listenForKeys() {
  let previous;
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
      return;
    if (event.key === "Escape" && event.target.matches("input, select")) event.target.blur();
    if (event.target.matches("input")) return;
    const section = previous === "g" && SECTIONS.find(({ key }) => key === event.key);
    previous = event.key;
    const act = section ? () => go(linkTo(section.path)) : KEYS.get(event.key)?.[1];
    // A closed menu keeps the focus after a choice, and would take these keys for another.
    if (act || event.key === "g") event.preventDefault();
    act?.();
  });
}

/** In this page if it has a field, and otherwise in all jobs. */
function search() {
  const field = () => document.querySelector("main input");
  if (field()) return field().select();
  addEventListener("hashchange", () => field()?.focus(), { once: true });
  go(linkTo("jobs"));
}

function moveAmongRows(step) {
  const links = [...document.querySelectorAll("main .row-link")];
  links[Math.max(0, links.indexOf(document.activeElement) + step)]?.focus();
}

/** Choosing the system's own theme goes back to following the system. */
export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const { dataset } = document.documentElement;
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = next === system ? "" : next;
  localStorage.setItem("slipway.theme", dataset.theme);
}

export function showKeys() {
  const rows = [
    ...SECTIONS.map(({ key, name }) => [["g", key], name]),
    ...[...KEYS].map(([key, [name]]) => [[key], name]),
  ];
  const row = ([keys, name]) =>
    h(
      "",
      h("dt", name),
      h(
        "dd",
        keys.map((key) => h("kbd", key)),
      ),
    );
  ask({ title: "Keyboard shortcuts", body: h("dl.keys", rows.map(row)) });
}
