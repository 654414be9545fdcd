// Builds and updates the page. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "path"]);

/** `h("a.button", {href}, "Text")`. Null, undefined and false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const {
    key,
    style,
    class: more,
    ...attributes
  } = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  element.classList.add(...classes, ...(more ? [more] : []));
  Object.assign(element, { key, handlers: {} });
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of rest.flat(Infinity).filter(isShown)) element.append(child);
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** Makes `parent` hold `content`, keeping the nodes that stay, with their focus and scrolling. */
export function render(parent, content) {
  patchChildren(parent, [...h("", content).childNodes]);
}

function patchChildren(parent, wanted) {
  const keys = new Set(wanted.map((node) => node.key));
  const keyed = new Map();
  for (const node of [...parent.childNodes].filter((node) => node.key)) {
    if (keys.has(node.key)) keyed.set(node.key, node);
    else node.remove();
  }
  let here = parent.firstChild;
  for (const next of wanted) {
    const isAlike = here && !here.key && here.nodeName === next.nodeName;
    const kept = next.key ? keyed.get(next.key) : isAlike && here;
    if (kept && kept === here) here = here.nextSibling;
    else parent.insertBefore(kept || next, here);
    if (kept) patch(kept, next);
  }
  while (here) {
    const extra = here;
    here = here.nextSibling;
    extra.remove();
  }
}

function patch(node, next) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== next.data) node.data = next.data;
    return;
  }
  const { value } = next;
  const isTyping = node === document.activeElement && node.defaultValue === next.defaultValue;
  for (const name of node.getAttributeNames()) {
    if (!next.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (node.getAttribute(name) === value) continue;
    // The content security policy refuses `style` as an attribute.
    if (name === "style") node.style.cssText = next.style.cssText;
    else node.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...node.handlers, ...next.handlers })) {
    node[name] = next.handlers[name] ?? null;
  }
  node.handlers = next.handlers;
  patchChildren(node, [...next.childNodes]);
  const isField = node.matches("select") || (node.matches("input") && !isTyping);
  if (isField && node.value !== value) node.value = value;
}
