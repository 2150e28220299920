// What page.py wrote, and the few helpers that all parts share. An image is its number.

export const $ = (id) => document.getElementById(id);
export const content = JSON.parse($("content").textContent);
export const { classes, domains, images } = content;

// A decision is the name of a class, DROP, or null for none.
export const DROP = "";
export const givenLabel = (image) => classes[images.label[image]];
export const earlierFixes = new Map(
  content.fixes.map(([image, label]) => [image, label < 0 ? DROP : classes[label]]),
);
export const setOf = new Map(
  content.sets.flatMap((set) => set.images.map((image) => [image, set])),
);

export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;
export const some = (names) =>
  names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${number(names.length - 3)} more` : "");

/** A name without its case, Unicode form and style of spaces. */
export const loosely = (name) =>
  name
    .normalize("NFKC")
    .toLowerCase()
    .replace(/[\s_]+|(?<=[\p{L}\d])-+(?=[\p{L}\d])/gu, " ")
    .trim();

/** Map each key to its value, or to null where several values have that key. */
export function uniquely(values, keyOf) {
  const found = new Map();
  for (const value of values) {
    const key = keyOf(value);
    found.set(key, found.has(key) ? null : value);
  }
  return found;
}

/** Names only ever become text nodes. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}
