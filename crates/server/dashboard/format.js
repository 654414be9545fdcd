// Numbers, times and names as people read them.

const NUMBER = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 3,
  roundingPriority: "lessPrecision",
});
const SPANS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
const SUFFIXES = { n: 1e-9, u: 1e-6, m: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, P: 1e15, E: 1e18 };

export const number = (value) =>
  value >= 100 ? Math.round(value).toLocaleString("en") : NUMBER.format(value);

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** The two largest units: `2h 5m`. */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const at = SPANS.findIndex(([, size]) => whole >= size);
  if (at < 0) return "0s";
  const [[unit, size], smaller] = SPANS.slice(at);
  const rest = smaller ? Math.floor((whole % size) / smaller[1]) : 0;
  return `${Math.floor(whole / size)}${unit}${rest ? ` ${rest}${smaller[0]}` : ""}`;
}

/** Until now, if there is no `to`. */
export const secondsBetween = (from, to) =>
  ((to ? new Date(to) : Date.now()) - new Date(from)) / 1000;

export function relative(time) {
  const seconds = secondsBetween(time);
  if (Math.abs(seconds) < 10) return "just now";
  return seconds > 0 ? `${duration(seconds).split(" ")[0]} ago` : `in ${duration(-seconds)}`;
}

export const dateTime = (time) =>
  new Date(time).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
    hourCycle: "h23",
  });

export const clock = (time, timeStyle = "medium") =>
  new Date(time).toLocaleTimeString(undefined, { timeStyle, hourCycle: "h23" });

/** A mark on an axis that is `length` milliseconds long. */
export const clockOrDate = (time, length) => (length > 86400_000 ? dateTime(time) : clock(time));

/** The server's days are in UTC. */
export const day = (time) =>
  new Date(time).toLocaleDateString(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

/** A Kubernetes quantity in cores, bytes or devices. */
export function quantity(text) {
  const [, digits, suffix, binary] = text.match(/^(.*?)([numkKMGTPE]?)(i?)$/);
  return (
    Number(digits) * (binary ? 1024 ** ("KMGTPE".indexOf(suffix) + 1) : (SUFFIXES[suffix] ?? 1))
  );
}

export const isBytes = (resource) => /^(memory|ephemeral-storage|hugepages-)/.test(resource);

export function amount(resource, value) {
  if (!isBytes(resource) || value === 0) return number(value);
  const power = Math.min(5, Math.max(0, Math.floor(Math.log2(value) / 10)));
  return `${number(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function resourceName(resource) {
  return (
    { cpu: "CPU", memory: "Memory", pods: "Pods", "nvidia.com/gpu": "GPU" }[resource] ?? resource
  );
}

/** Accelerators first, since they are what is scarce. */
export function byScarcity(left, right) {
  const rank = (name) => (name.includes("/") ? 0 : name === "cpu" ? 1 : name === "memory" ? 2 : 3);
  return rank(left) - rank(right) || left.localeCompare(right);
}

/** `8 GPU · 32 CPU · 256 GiB`, from quantities or numbers. */
export function resources(amounts) {
  const describe = (name) => {
    const text = amount(name, quantity(String(amounts[name])));
    return (name === "memory" ? text : `${text} ${resourceName(name)}`).replace(" ", "\u00a0");
  };
  const names = Object.keys(amounts).filter((name) => name !== "pods");
  return names.sort(byScarcity).map(describe).join(" · ");
}

/** Admission's words, with its quantities in the units of the figures beside them. */
export const inPlainUnits = (message) =>
  message.replace(
    /\b[\d.]+(m|[KMGTP]i)(?= (cpu|memory|ephemeral-storage|hugepages-|free))/g,
    (text, suffix) => amount(suffix === "m" ? "cpu" : "memory", quantity(text)),
  );

/** Resource-hours, in which bytes count by the GiB. */
export const inHours = (resource, value) => (isBytes(resource) ? value / 2 ** 30 : value);

export const hoursUnit = (resource) =>
  isBytes(resource) ? "GiB-hours" : `${resourceName(resource)}-hours`;

/** A metric, which may be of any size and sign. */
export function measure(value) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15))
    return value.toExponential(2).replace(/\.?0+e/, "e");
  const notation = size >= 1e6 ? "compact" : "standard";
  return value.toLocaleString("en", {
    notation,
    maximumSignificantDigits: size >= 1e4 && size < 1e6 ? 6 : 4,
  });
}

/** `bentoTag` and `GpuMemory` as `Bento tag` and `GPU memory`. */
export const words = (name) =>
  name
    .replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (letter) => ` ${letter.toLowerCase()}`)
    .replace(/^./, (letter) => letter.toUpperCase())
    .replace(/^Gpu\b/, "GPU");

export const shortDigest = (text) => text.replace(/(sha256:[0-9a-f]{12})[0-9a-f]+/, "$1");

/** A message's own words, and the lines that it quotes. */
export function splitMessage(message) {
  const [first, ...quoted] = message.split("\n");
  return [first.replace(/ Its log ends:$/, ""), quoted.join("\n")];
}

export const replicaName = ({ role, index, alias }) => alias ?? `${role.toLowerCase()}-${index}`;

/** What a terminal would be left showing: no colour codes, and only a progress bar's last state. */
export function plainLog(text) {
  const lines = text
    .replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "")
    .replace(/\n$/, "")
    .split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "");
}
