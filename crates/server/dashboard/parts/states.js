// Placeholders for content that is empty or failed to load.

import { h } from "../dom.js";
import { icon } from "./icons.js";

const FAILURES = {
  0: ["alert", "Cannot reach Slipway"],
  400: ["search", "That cannot be looked up"],
  403: ["lock", "You do not have access"],
  404: ["compass", "Not found"],
};

export function empty(symbol, title, text, action) {
  return h(".empty", h(".emblem", icon(symbol)), h("h3", title), text && h("p", text), action);
}

export function failure(error, retry) {
  const [symbol, title] = FAILURES[error.status] ?? ["alert", "Something went wrong"];
  const button = retry && h("button.button", { type: "button", onclick: retry }, "Try again");
  return h("", { role: "alert" }, empty(symbol, title, error.message, button));
}

export const loading = () => h(".loading", "Loading…");

/** Shows what `settled` gave. */
export const orFailure = ({ value, error }, view) => (error ? failure(error) : view(value));

export function staleNotice(error) {
  return h(
    ".notice",
    { key: "stale", role: "alert" },
    icon("alert"),
    h("span", `${error.message.replace(/\.?$/, ".")} This page may be out of date.`),
  );
}
