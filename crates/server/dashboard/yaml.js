// A manifest as YAML that kubectl reads back unchanged.

const FIRST_KEYS = ["apiVersion", "kind", "name", "metadata"];
const PLAIN = /^[A-Za-z_/][\w./-]*(:[\w./-]+)*$/;
const RESERVED = /^(y|n|yes|no|on|off|true|false|null)$/i;
// A block needs its first line of text to show the indentation, and cannot hold control characters.
const FITS_BLOCK = /^\n*(?=\S)[^\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff]*\S\n?$/;

function scalar(value) {
  if (typeof value === "string" && PLAIN.test(value) && !RESERVED.test(value)) return value;
  const encode = (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\x7f-\x9f\u2028\u2029\ufeff]/g, encode);
}

const isNested = (value) =>
  value !== null && typeof value === "object" && Object.keys(value).length > 0;

/** Each line is `[indentation and dashes, key or "", the rest]`. */
export function yamlLines(value, indent = "") {
  const deeper = `${indent}  `;
  if (!isNested(value)) {
    if (typeof value !== "string" || !value.includes("\n") || !FITS_BLOCK.test(value)) {
      return [[indent, "", scalar(value)]];
    }
    const lines = value
      .replace(/\n$/, "")
      .split("\n")
      .map((line) => [line && indent, "", line]);
    return [[indent, "", value.endsWith("\n") ? "|" : "|-"], ...lines];
  }
  if (Array.isArray(value)) {
    return value.flatMap((item) => {
      const [[lead, ...first], ...rest] = yamlLines(item, deeper);
      return [[`${indent}- ${lead.slice(deeper.length)}`, ...first], ...rest];
    });
  }
  const keys = new Set([...FIRST_KEYS.filter((key) => key in value), ...Object.keys(value)]);
  return [...keys].flatMap((key) => {
    const lines = yamlLines(value[key], deeper);
    if (isNested(value[key])) return [[indent, `${scalar(key)}:`, ""], ...lines];
    return [[indent, `${scalar(key)}:`, ` ${lines[0][2]}`], ...lines.slice(1)];
  });
}
