// A line over time. It stretches to its box, so it needs no measuring.

import { h, render } from "../dom.js";
import { clock, clockOrDate, measure } from "../format.js";

/** Each point is `{time, value}`, in order of time, which is in milliseconds. */
export function lineChart(name, points) {
  const values = points.map(({ value }) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const [start, end] = [points[0].time, points.at(-1).time];
  const x = ({ time }) => (end > start ? (100 * (time - start)) / (end - start) : 100);
  // Halved first, so that the difference of any two numbers is finite.
  const y = ({ value }) =>
    high > low ? 100 * ((high / 2 - value / 2) / (high / 2 - low / 2)) : 50;
  const line = `M${points.map((point) => `${x(point).toFixed(2)} ${y(point).toFixed(2)}`).join("L")}`;
  const dot = (point) => h(".dot", { style: { left: `${x(point)}%`, top: `${y(point)}%` } });
  const onpointermove = ({ currentTarget: plot, clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point) - (100 * (clientX - left)) / width);
    const nearest = points.reduce((best, next) => (distance(next) < distance(best) ? next : best));
    render(plot.lastChild, [
      dot(nearest),
      h(
        ".tip",
        { class: x(nearest) < 50 ? "at-end" : "at-start" },
        h("b", measure(nearest.value)),
        h("span.muted", ` at ${clock(nearest.time)}`),
      ),
    ]);
  };
  const range = `from ${measure(values[0])} to ${measure(values.at(-1))}`;
  return h(
    ".chart.accent",
    h(
      ".scale",
      (high > low ? [high, low / 2 + high / 2, low] : [null, low, null]).map((value) =>
        h("span", value !== null && measure(value)),
      ),
    ),
    h(
      ".plot.lined",
      { role: "img", "aria-label": `${name}: ${range}`, onpointermove },
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path.area", { d: `${line}V100H${x(points[0])}z` }),
        h("path", { d: line }),
      ),
      dot(points.at(-1)),
      h(".cursor"),
    ),
    h(
      ".axis",
      [start, end].map((time) => h("span", clockOrDate(time, end - start))),
    ),
  );
}
