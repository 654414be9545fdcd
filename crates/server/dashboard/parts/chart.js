// A column chart, in plain elements so that it needs no measuring.

import { h } from "../dom.js";

const TIME_STEPS = [1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10800, 21600, 43200];

/** The smallest of 1, 2, 5, 10, 20 and so on that is at least `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= value);
}

export const roundUpSeconds = (value) =>
  TIME_STEPS.find((step) => step >= value) ?? 86400 * roundUp(value / 86400);

export function legend(series) {
  return h(
    "ul.legend",
    series.map(({ name, colour }) => h("li", { class: colour }, name)),
  );
}

/**
 * Each series is `{name, colour}`, and each point `{label, values}` with a value for each series.
 * They are stacked. With `isCumulative`, each value includes those before it, as percentiles do.
 */
export function columnChart({ series, points, format, step = roundUp, isCumulative }) {
  const heights = ({ values }) =>
    values.map((value, at) =>
      Math.max(0, (value ?? 0) - (isCumulative ? (values[at - 1] ?? 0) : 0)),
    );
  const highest = Math.max(
    ...points.map((point) => heights(point).reduce((sum, part) => sum + part, 0)),
  );
  const top = 2 * step(highest / 2 || 1);
  const column = (point, at) => {
    const texts = point.values.map((value) => (value === undefined ? "none" : format(value)));
    const ariaLabel = `${point.label}: ${series.map(({ name }, which) => `${name} ${texts[which]}`).join(", ")}`;
    const bar = (height, which) =>
      height > 0 &&
      h(".bar", { class: series[which].colour, style: { height: `${(100 * height) / top}%` } });
    const tip = series.map(({ name, colour }, which) =>
      h("li", { class: colour }, name, h("b", texts[which])),
    );
    return h(
      ".column",
      { role: "img", "aria-label": ariaLabel, tabindex: at === points.length - 1 ? 0 : -1 },
      heights(point).map(bar),
      h(
        ".tip",
        { class: at < points.length / 2 ? "after" : "before" },
        h("b", point.label),
        h("ul.legend", tip),
      ),
    );
  };
  const marks = [0, 0.5, 1].map((part) => points[Math.round(part * (points.length - 1))].label);
  return h(
    ".chart",
    h(
      ".scale",
      [top, top / 2, 0].map((value) => h("span", format(value))),
    ),
    h(".plot", { onkeydown: moveAmongColumns }, points.map(column)),
    h(
      ".axis",
      marks.map((label) => h("span", label)),
    ),
    legend(series),
  );
}

function moveAmongColumns({ key, target }) {
  ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[
    key
  ]?.focus();
}
