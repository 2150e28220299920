// Write fixes.csv, and read it back as people and spreadsheets save it.

import { classes, DROP, images, loosely, some, uniquely } from "./dataset.js";

/** As csv_cell in text.py: an apostrophe before what a spreadsheet would run as a formula. */
export const defused = (text) =>
  /^[=+\-@\t\r]/.test(text) && !/^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text)
    ? `'${text}`
    : text;

export function writeFixes(fixes) {
  const cell = (text) => (/[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  const lines = [...fixes]
    .sort(([first], [second]) => first - second)
    .map(([image, label]) => `${cell(defused(images.path[image]))},${cell(defused(label))}\n`);
  return `path,label\n${lines.join("")}`;
}

function decoded(bytes) {
  const encoding = { 255: "utf-16le", 254: "utf-16be" }[bytes[0]] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error('it is not Unicode text; save it as "CSV UTF-8"');
  }
}

/** Yield the cells of each row. */
function* parsed(text, separator) {
  const cell = new RegExp(
    ` *(?:"([^"]*(?:""[^"]*)*)" *|(?![ "])([^${separator}\r\n]*))([${separator}]|\r\n?|\n|$)`,
    "y",
  );
  for (let row = 1; cell.lastIndex < text.length; row++) {
    const cells = [];
    for (let end = separator; end === separator; ) {
      const found = cell.exec(text);
      if (!found) throw new Error(`row ${row} has a stray "`);
      cells.push(found[1]?.replaceAll('""', '"') ?? found[2]);
      end = found[3];
    }
    yield cells;
  }
}

function pathsAndLabels(text) {
  const heading = /^.*\b(?:path\b.*\blabel|label\b.*\bpath)\b.*$/im.exec(text);
  const separator = heading?.[0].match(/[,;\t|]/)?.[0];
  const [first = [], ...rows] = separator ? parsed(text.slice(heading.index), separator) : [];
  const names = first.map(loosely);
  const [path, label] = [names.indexOf("path"), names.indexOf("label")];
  if (path < 0 || label < 0) throw new Error("it needs a first row that names path and label");
  if (names.includes("flagged")) throw new Error("it holds an audit's findings, and no fixes");
  return rows
    .filter((cells) => cells.some((cell) => cell.trim()))
    .map((cells) => {
      if (cells.length <= Math.max(path, label) || cells.slice(names.length).some(Boolean)) {
        throw new Error(`the row "${cells.join(separator)}" does not fit the headings`);
      }
      return [cells[path], cells[label]];
    });
}

/** Return a function from a spelling to the one name's place that it fits best, if any. */
function finder(names, ...spellings) {
  const tables = spellings.map((spell) => uniquely(names.keys(), (at) => spell(names[at])));
  return (name) => tables.reduce((at, table, how) => at ?? table.get(spellings[how](name)), null);
}

/** Return the file's decisions by image, and the paths that are of no image. Throws if unusable. */
export function readFixes(bytes) {
  const bare = (text) => text.trim().replace(/^'(?=[=+\-@\t\r])/, "");
  const tidy = (path) => bare(path).normalize().replaceAll("\\", "/").replace(/^\.\//, "");
  const imageAt = finder(images.path, String, tidy);
  const classAt = finder(classes, String, bare, (name) => loosely(bare(name)).replace(/\.0$/, ""));
  const [fixes, unknown] = [new Map(), []];
  for (const [path, cell] of pathsAndLabels(decoded(bytes))) {
    const label = classes[classAt(cell)] ?? (bare(cell) === "-1" ? DROP : bare(cell));
    const image = imageAt(path) ?? null;
    if (image === null) unknown.push(path || "(no path)");
    else if ((fixes.get(image) ?? label) === label) fixes.set(image, label);
    else throw new Error(`it has two different fixes for ${path}`);
  }
  if (unknown.length && !fixes.size) {
    throw new Error(`none of its paths is in this dataset: ${some(unknown)}`);
  }
  return { fixes, unknown };
}
