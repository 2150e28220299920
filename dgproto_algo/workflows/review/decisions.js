// The decisions, and how the browser keeps them. Under the dataset's key it stores:
//
//   entries  by an image's id, [decision, given, time, known, isOnly, isNew]:
//              given   the image's label in the data at that time
//              known   earlier values that were exported or overruled; a fix of --fixes that is
//                      none of these is news, and wins
//              isOnly  no other file had its content, so the entry may follow it to another path
//              isNew   the decision named no class of the data
//   steps    for undo, each a list of [id, the decision before]
//   taken    by the key of a page of format 1, how much of its log has become entries

import { defused } from "./csv.js";
import { classes, content, DROP, earlierFixes, givenLabel, images, uniquely } from "./dataset.js";

const UNDONE_CHANGES = 20_000; // older steps are forgotten, as all pages share about 5 MB
const contentOf = (id) => id.slice(0, 12);
const imageById = new Map(images.id.map((id, image) => [id, image]));
const imageByContent = uniquely(images.id.keys(), (image) => contentOf(images.id[image]));
export const isClass = Set.prototype.has.bind(new Set(classes));

const kept = { entries: new Map(), steps: [], taken: {}, text: null, byImage: new Map() };

/** Every decision in force, by image. The page shows this map, and exports it. */
export const decisions = new Map();
export const decisionOf = (image) => decisions.get(image) ?? null;
export const status = { isSaved: true, setAside: 0, overruled: 0 };
export const canUndo = () => kept.steps.length > 0;

function storedText(key) {
  try {
    return localStorage.getItem(key);
  } catch {
    status.isSaved = false;
    return null;
  }
}

function parsedOrNull(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function merge(entries = {}) {
  for (const [id, entry] of Object.entries(entries)) {
    if (entry[2] > (kept.entries.get(id)?.[2] ?? 0)) kept.entries.set(id, entry);
  }
}

/** Take in what another tab has stored, and say whether there was anything. */
export function sync() {
  const text = storedText(content.key);
  if (text === kept.text) return false;
  const stored = parsedOrNull(text) ?? {};
  Object.assign(kept, { text, steps: stored.steps ?? [], taken: stored.taken ?? {} });
  merge(stored.entries);
  resolve();
  return true;
}

function save() {
  resolve();
  const entries = Object.fromEntries(kept.entries);
  for (const steps of [kept.steps, []]) {
    const text = JSON.stringify({ format: content.format, entries, steps, taken: kept.taken });
    try {
      localStorage.setItem(content.key, text);
      kept.text = text;
      status.isSaved = true;
      return;
    } catch {
      status.isSaved = false;
    }
  }
}

/** Work out the decisions in force from the earlier fixes and each image's newest entry. */
function resolve() {
  Object.assign(status, { setAside: 0, overruled: 0 });
  kept.byImage.clear();
  for (const [id, entry] of kept.entries) {
    const [decision, , time, , isOnly] = entry;
    const image = imageById.get(id) ?? (isOnly ? imageByContent.get(contentOf(id)) : null) ?? null;
    if (image === null) status.setAside += decision !== null;
    else if (time > (kept.byImage.get(image)?.[2] ?? 0)) kept.byImage.set(image, entry);
  }
  decisions.clear();
  for (const [image, fix] of earlierFixes) decisions.set(image, fix);
  for (const [image, [decision, given, , known, , isNew]] of kept.byImage) {
    const fix = earlierFixes.get(image) ?? decision;
    const isRelabelledSince = ![given, decision].includes(givenLabel(image));
    if (fix !== decision && !known.includes(fix)) status.overruled += decision !== null;
    else if (decision === null) decisions.delete(image);
    else if (decision !== DROP && (isRelabelledSince || !(isNew || isClass(decision)))) {
      status.setAside++;
    } else decisions.set(image, decision);
  }
}

function write(image, decision, alsoKnown) {
  const [, , time = 0, known = []] = kept.byImage.get(image) ?? [];
  const id = images.id[image];
  kept.entries.set(id, [
    decision,
    givenLabel(image),
    Math.max(Date.now(), time + 1),
    [...new Set([...known, ...alsoKnown])].filter((value) => typeof value === "string"),
    Number(imageByContent.get(contentOf(id)) === image),
    Number(Boolean(decision) && !isClass(decision)),
  ]);
}

/** Make these [image, decision] as one step of undo, and return how many changed anything. */
export function decide(wanted) {
  sync();
  const changes = [...new Map(wanted)].filter(([image, value]) => value !== decisionOf(image));
  if (!changes.length) return 0;
  for (const [image, value] of changes) {
    write(image, value, [earlierFixes.get(image), decisionOf(image)]);
  }
  kept.steps.push(changes.map(([image]) => [images.id[image], decisionOf(image)]));
  let held = kept.steps.reduce((sum, step) => sum + step.length, 0);
  while (held > UNDONE_CHANGES && kept.steps.length > 1) held -= kept.steps.shift().length;
  save();
  return changes.length;
}

/** Take the last step back, and return its images. */
export function undo() {
  sync();
  const step = (kept.steps.pop() ?? []).filter(([id]) => imageById.has(id));
  for (const [id, before] of step) {
    write(imageById.get(id), before, [earlierFixes.get(imageById.get(id))]);
  }
  save();
  return step.map(([id]) => imageById.get(id));
}

/** A file now holds these decisions. Coming back as --fixes, it must not undo later ones. */
export function noteExport() {
  for (const [image, [decision]] of kept.byImage) {
    if (decision !== null && decision === decisionOf(image)) write(image, decision, [decision]);
  }
  save();
}

/** A page of format 1 stored a log of [path as in the CSV, number of a class or -1]. */
function takeLog(log, former) {
  const imageAt = new Map(images.path.map((path, image) => [defused(path), image]));
  const values = new Map();
  for (const [path, label] of log.slice(kept.taken[former.key] ?? 0)) {
    const [image, value] = [imageAt.get(path), label < 0 ? DROP : former.classes[label]];
    if (image !== undefined && !kept.byImage.has(image) && (value === DROP || isClass(value))) {
      values.set(image, [value, ...(values.get(image) ?? [])]);
    }
  }
  for (const [image, all] of values) {
    write(image, all[0], former.fixed ? [...all, earlierFixes.get(image)] : all);
  }
  kept.taken[former.key] = log.length;
}

export function load() {
  sync();
  for (const former of content.former) {
    const stored = parsedOrNull(storedText(former.key));
    if (Array.isArray(stored)) takeLog(stored, former);
    else if (stored) {
      merge(stored.entries);
      kept.taken = { ...stored.taken, ...kept.taken };
    }
    resolve();
  }
  save();
}
