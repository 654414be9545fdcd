// What surrounds every page: navigation, the namespace, the theme and who is signed in.

import { token } from "./api.js";
import { h } from "./dom.js";
import { SECTIONS, showKeys, toggleTheme } from "./keys.js";
import { ask } from "./parts/dialog.js";
import { icon } from "./parts/icons.js";
import { empty } from "./parts/states.js";
import { select } from "./parts/widgets.js";
import { currentRoute, go, linkTo, linkWith } from "./route.js";

/** No namespace can have this name. */
const ANOTHER = "…";
const STATES = { live: "Live", polling: "Refreshing every 5 s", reconnecting: "Reconnecting" };

export const brand = () => [
  h("img", { src: "assets/icon.svg", alt: "", width: 28, height: 28 }),
  "Slipway",
];

export function shell({ viewer, namespace, path, state, signOut }, body) {
  const link = ({ path: to, name, symbol }) =>
    h("a", { href: linkTo(to), "aria-current": to === path && "page" }, icon(symbol), name);
  const tool = (symbol, name, onclick) =>
    h("button.tool", { type: "button", title: name, "aria-label": name, onclick }, icon(symbol));
  return h(
    ".shell",
    { key: "shell" },
    h(
      "button.skip",
      { type: "button", onclick: () => document.querySelector("main").focus() },
      "Skip to content",
    ),
    h(
      "header.sidebar",
      h("a.brand", { href: linkTo("") }, brand()),
      namespacePicker(viewer, namespace),
      h("nav", { "aria-label": "Pages" }, SECTIONS.map(link)),
      h(
        ".sidebar-end",
        h(
          ".connection",
          { "data-state": state },
          STATES[state] ?? "Connecting",
          h("span.muted", viewer.cluster),
        ),
        h(
          ".viewer",
          { title: viewer.name },
          viewer.name.replace(/^system:serviceaccount:/, "") || "Authentication is off",
        ),
        h(
          ".tools",
          tool("contrast", "Switch theme", toggleTheme),
          tool("keyboard", "Keyboard shortcuts", showKeys),
          token.get() && tool("exit", "Sign out", signOut),
        ),
      ),
    ),
    h("main", { tabindex: -1 }, body),
  );
}

function namespacePicker(viewer, namespace) {
  const names = [...new Set([...viewer.namespaces, namespace])].filter(Boolean).sort();
  const all =
    viewer.allNamespaces || !namespace
      ? [["", viewer.allNamespaces ? "All namespaces" : "None"]]
      : [];
  const options = [...all, ...names.map((name) => [name, name]), [ANOTHER, "Another…"]];
  const onchange = ({ target }) => {
    if (target.value !== ANOTHER) return switchTo(target.value);
    target.value = namespace ?? "";
    askForNamespace();
  };
  return select({ "aria-label": "Namespace", onchange }, options, namespace);
}

function switchTo(namespace) {
  go(currentRoute().path.includes("/") ? linkTo("jobs", { namespace }) : linkWith({ namespace }));
}

function askForNamespace() {
  const field = h(
    "label.field",
    "Name",
    h("input", { name: "namespace", required: true, spellcheck: "false" }),
  );
  ask({
    title: "Go to a namespace",
    body: field,
    verb: "Go",
    act: (form) => switchTo(form.namespace.trim()),
  });
}

export function chooseNamespace(viewer) {
  const text = `${viewer.name} may not list jobs across the cluster, and no namespace of yours has had one lately.`;
  return empty(
    "compass",
    "Choose a namespace",
    text,
    h("button.button", { onclick: askForNamespace }, "Name one"),
  );
}
