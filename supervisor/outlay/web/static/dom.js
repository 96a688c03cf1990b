// Describes elements with `h`, and makes the document match with `patch`. Elements are changed in
// place, so focus, selection, scrolling and typed text outlive an update. No string becomes markup.

const SVG_TAGS = new Set(["svg", "path"]);
const NOT_ATTRIBUTES = new Set(["key", "created"]);
const UNPRINTABLE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029]/gu;
const drawnFrom = new WeakMap();

/** `name` is a tag and classes, as in "p.muted". Properties are attributes, `key`, "--variables"
 * and "onevent" handlers, and `created`, which is given a new element. A child that is null,
 * undefined, false or "" is left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const given = children[0]?.constructor === Object && !children[0].tag;
  const properties = given ? children.shift() : {};
  if (classes.length) properties.class = classes.join(" ");
  return { tag, properties, children };
}

export function patch(parent, children) {
  const wanted = children.flat(Infinity).filter((child) => child || child === 0);
  const keyOf = counter();
  const keys = wanted.map(keyOf);
  const kept = new Set(keys);
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const key = drawnFrom.get(node)?.key;
    if (kept.has(key)) existing.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  wanted.forEach((child, index) => {
    const node = existing.get(keys[index]) ?? create(child);
    update(node, child, drawnFrom.get(node)?.child);
    drawnFrom.set(node, { key: keys[index], child });
    if (!existing.has(keys[index])) child.properties?.created?.(node);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

/** Tells siblings apart by tag, class and key, and then by order. */
function counter() {
  const seen = new Map();
  return ({ tag, properties }) => {
    const kind = `${tag} ${properties?.class} ${properties?.key}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return `${seen.get(kind)} ${kind}`;
  };
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

function update(node, child, before) {
  if (child === before) return;
  if (!child.tag) {
    node.data = printable(child);
    return;
  }
  for (const name of Object.keys({ ...before?.properties, ...child.properties })) {
    const value = child.properties[name] ?? false;
    if (NOT_ATTRIBUTES.has(name) || value === (before?.properties[name] ?? false)) continue;
    if (name.startsWith("on")) node[name] = value || null;
    else if (name.startsWith("--")) node.style.setProperty(name, value === false ? "" : value);
    else if (value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : printable(value));
  }
  // An element that is never given children, such as a form's output, may keep its own.
  if (child.children.length || before?.children.length) patch(node, child.children);
}

/** Spells out the characters that hide or reorder text. */
export function printable(text) {
  const spelled = (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replaceAll("\r\n", "\n").replace(UNPRINTABLE, spelled);
}
