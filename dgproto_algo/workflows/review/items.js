// What there is to decide, and what each action means for it. An item is a row, which is about one
// image, or a set of copies. Nothing here depends on the filters or the view.

import { classes, content, DROP, earlierFixes, givenLabel, setOf } from "./dataset.js";
import { decisionOf, decisions } from "./decisions.js";

export const KINDS = {
  label: "Wrong labels",
  outlier: "Outliers",
  duplicate: "Duplicates",
  doubtful: "Doubtful, not flagged",
  fixed: "Earlier fixes",
  other: "Decided, not suspect",
};

export const items = [];
const rowByImage = new Map();
export const rowOf = (image) => rowByImage.get(image);
export const isSet = (item) => item.kinds[0] === "duplicate";

/** Give an image a row, so that no decision is exported unseen. */
export function addRow(image, fields = { kinds: [] }) {
  if (rowByImage.has(image)) return;
  const row = { neighbours: [], ...fields, image, images: [image] };
  if (earlierFixes.has(image)) row.kinds.push("fixed");
  if (!row.kinds.length) row.kinds.push("other");
  rowByImage.set(image, row);
  items.push(row);
}

export function addItems() {
  const addRows = (rows) => {
    for (const row of rows) addRow(row.image, row);
  };
  addRows(content.rows.filter((row) => row.kinds[0] !== "doubtful"));
  for (const set of content.sets.slice(0, content.shownSets)) {
    items.push(Object.assign(set, { kinds: ["duplicate"] }));
  }
  addRows(content.rows);
  for (const image of earlierFixes.keys()) addRow(image);
}

/** An image that no row shows needs one, unless its set shows it. Says whether any was added. */
export function addRowsFor(decided = decisions.keys()) {
  const before = items.length;
  for (const image of decided) if (!setOf.get(image)?.kinds) addRow(image);
  return items.length > before;
}

/** No class is right for an outlier, even if its label is flagged too. */
export function suggestionOf(row) {
  if (row.kinds.includes("outlier")) return DROP;
  return classes[row.suggested] ?? earlierFixes.get(row.image) ?? null;
}

export const remaining = (set) => set.images.filter((image) => decisionOf(image) !== DROP);
export const copyToKeep = (set) => remaining(set)[0] ?? set.images[0];
export const isLost = (set) => set !== undefined && !remaining(set).length;

export function stateOfImage(image) {
  const decision = decisionOf(image);
  if (decision === null) return "undecided";
  if (decision === DROP) return "dropped";
  return decision === givenLabel(image) ? "kept" : "relabelled";
}

/** To relabel every copy is not yet to say that all of them should stay. */
export function stateOf(item) {
  if (!isSet(item)) return stateOfImage(item.image);
  const left = remaining(item).map(stateOfImage);
  if (left.length > 1 && (left.includes("undecided") || !left.includes("kept"))) return "undecided";
  return left.length < item.images.length ? "dropped" : "kept";
}

// Each of the following returns a list of [image, decision].

const all = (some, decision) => some.map((image) => [image, decision]);
const notRelabelled = (set) => set.images.filter((image) => stateOfImage(image) !== "relabelled");

/** The label of the copy that stays is a question of its own, and is left as it is. */
export const keepOnly = (set, chosen) =>
  set.images.map((image) => [image, image === chosen ? decisionOf(image) || null : DROP]);

export const CHANGES = {
  accept(item) {
    if (isSet(item)) return keepOnly(item, copyToKeep(item));
    return suggestionOf(item) === null ? [] : all(item.images, suggestionOf(item));
  },
  keep: (item) =>
    (isSet(item) ? notRelabelled(item) : item.images).map((image) => [image, givenLabel(image)]),
  relabel: (item, label) =>
    all(isSet(item) && !isLost(item) ? remaining(item) : item.images, label),
  drop: (item) => all(item.images, DROP),
  clear: (item) => all(isSet(item) ? notRelabelled(item) : item.images, null),
};

/** As Findings.accepted: it overrules no decision, and drops no image. */
export const acceptable = (some, above) =>
  some.filter(
    (item) =>
      item.kinds[0] === "label" &&
      item.score > above &&
      suggestionOf(item) !== DROP &&
      stateOf(item) === "undecided",
  );
