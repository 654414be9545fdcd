// Small pieces that several pages share.

import { h } from "../dom.js";
import { dateTime, relative } from "../format.js";
import { toast } from "./dialog.js";
import { icon } from "./icons.js";

/** The colour of each phase, outcome of an attempt and state of a queue or node. The rest are grey. */
const TONES = {
  accent: ["Starting"],
  active: ["Running", "Upgrading"],
  good: ["Succeeded", "Active"],
  bad: ["Failed", "Invalid", "Tainted"],
  warning: ["Restarting", "Degraded", "Disrupted", "Paused", "Suspect", "Stuck"],
  waiting: ["Queued"],
};

export const tone = (state) =>
  Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "idle";

export const badge = (state, colour = tone(state)) => h("span.badge", { class: colour }, state);

export const NONE = "–";

export const time = (value) =>
  value ? h("time", { datetime: value, title: dateTime(value) }, relative(value)) : NONE;

export function heading(title, text, ...controls) {
  return h(".heading", h("", h("h1", title), text && h("p.muted", text)), h(".actions", controls));
}

export function card(title, aside, ...content) {
  return h(
    "section.card",
    { "aria-label": title },
    h(".card-head", h("h2", title), aside),
    content,
  );
}

/** `options` are pairs of a value and its label. */
export function select(attributes, options, chosen) {
  const option = ([value, label]) =>
    h("option", { value, selected: value === (chosen ?? "") }, label);
  return h("select", attributes, options.map(option));
}

/** Links of which one is current. Each choice is `[label, link, isCurrent]`. */
export function switcher(kind, label, choices) {
  const choice = ([text, href, isCurrent]) =>
    h("a", { href, "aria-current": isCurrent && "true" }, text);
  return h("nav", { class: kind, "aria-label": label }, choices.map(choice));
}

/** Each column is `[heading, cell(row), class]`. */
export function table(columns, rows, keyOf = (row) => row.uid) {
  // A narrow screen has no row of headings, and shows each cell's label beside it.
  const cells = (row) =>
    columns.map(([name, cell, kind]) => {
      const content = cell(row);
      return h("td", { class: kind, "data-label": content !== NONE && name }, content);
    });
  return h(
    ".table-frame",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map(([name, , kind]) => h("th", { scope: "col", class: kind }, name)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ),
  );
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    given.map(([name, value]) => h("", h("dt", name), h("dd", value))),
  );
}

export function meter(label, text, share, colour = "accent", note) {
  return h(
    ".meter",
    { class: colour },
    h(".meter-text", h("span", label), h("span.muted", text)),
    h(".meter-track", h("", { style: { width: `${Math.min(1, share || 0) * 100}%` } })),
    note && h("small.muted", note),
  );
}

export function button(symbol, text, onclick, kind) {
  return h("button.button", { type: "button", class: kind, onclick }, icon(symbol), text);
}

/** A link to another site, if `href` is that of a web page. */
export function externalLink(href, text, kind) {
  if (!/^https?:\/\//i.test(href ?? "")) return null;
  return h("a", { href, class: kind, target: "_blank", rel: "noreferrer" }, icon("link"), text);
}

export function save(content, fileName) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

export function copyAndDownload(text, fileName, ...more) {
  const copy = () =>
    navigator.clipboard.writeText(text).then(
      () => toast("Copied."),
      (error) => toast(error.message),
    );
  // Browsers offer the clipboard only over HTTPS and on loopback.
  return h(
    ".actions",
    more,
    navigator.clipboard && button("copy", "Copy", copy),
    button("download", "Download", () => save(text, fileName)),
  );
}
