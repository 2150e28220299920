// Turn keys and clicks into actions, and keep the page in step with the decisions.

import { addPictures, card, headline, paintCard, picture } from "./cards.js";
import { readFixes, writeFixes } from "./csv.js";
import { $, classes, counted, DROP, domains, element, images, number, some } from "./dataset.js";
import {
  canUndo,
  decide,
  decisionOf,
  decisions,
  load,
  noteExport,
  status,
  sync,
  undo,
} from "./decisions.js";
import { lostText, newClasses, openPicker, openSummary, openThreshold, tally } from "./dialogs.js";
import { addItems, addRowsFor, CHANGES, isSet, items, KINDS, keepOnly } from "./items.js";
import {
  currentItem,
  draw,
  fillWindow,
  groupAtCursor,
  isUndecided,
  itemsInView,
  lineFromCursor,
  paintList,
  reveal,
  view,
} from "./list.js";

const FILTERS = ["kind", "class", "domain", "state", "search"];
let isExported = true;

function say(message = "") {
  $("notice").textContent = message;
}

function paint() {
  const { shown, cursor, selected } = view;
  const decided = shown.length - shown.filter(isUndecided).length;
  const place = `${number(shown.length && cursor + 1)} of ${number(shown.length)}`;
  $("progress").textContent = $("place").textContent = `${place}; ${number(decided)} decided`;
  Object.assign($("meter"), { max: shown.length || 1, value: decided });
  $("plan").textContent = tally();
  $("undo").disabled = !canUndo();
  $("selection").hidden = !selected.size;
  const titles = [
    ...new Set([...selected].map((item) => (isSet(item) ? "copies" : headline(item)))),
  ];
  const what = titles.length === 1 ? titles[0] : `of ${number(titles.length)} groups`;
  $("selected").textContent = `${number(selected.size)} selected: ${what}`;
  $("lost-text").textContent = lostText();
  $("lost").hidden = !$("lost-text").textContent;
  $("unsaved").hidden = status.isSaved;
  $("aside").textContent = [
    status.setAside &&
      `Not applied, as the image or its class is gone or changed: ${counted(status.setAside, "saved decision")}.`,
    status.overruled &&
      `Replaced by a different fix in --fixes: ${counted(status.overruled, "saved decision")}.`,
  ]
    .filter(Boolean)
    .join(" ");
  paintList();
  if (!$("zoom").open) return;
  if (!currentItem()) return $("zoom").close();
  if ($("zoomed").firstChild?.item !== currentItem()) {
    $("zoomed").replaceChildren(card(currentItem(), "full"));
  }
  paintCard($("zoomed").firstChild);
}

function moveTo(at) {
  view.cursor = Math.max(Math.min(at, view.shown.length - 1), 0);
  paint();
  reveal();
}

/** The address holds the filters, so that a reload and Back bring the same list. */
function filter() {
  const query = new URLSearchParams(FILTERS.map((id) => [id, $(id).value]).filter(([, v]) => v));
  if (view.isGrid) query.set("view", "grid");
  history.replaceState(null, "", `#${query}`);
  $("as-list").ariaPressed = !view.isGrid;
  $("as-grid").ariaPressed = view.isGrid;
  draw();
  paint();
  if (!itemsInView().includes(currentItem())) reveal();
}

function filterAs(values) {
  for (const id of FILTERS) {
    $(id).value = values[id] ?? "";
    if ($(id).selectedIndex < 0) $(id).value = "";
  }
  filter();
}

function countKinds() {
  for (const option of [...$("kind").options].slice(1)) {
    const count = items.filter((item) => item.kinds.includes(option.value)).length;
    option.text = `${KINDS[option.value]} (${number(count)})`;
  }
}

function filterAsAddress() {
  const values = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  view.isGrid = values.view === "grid";
  filterAs(values);
}

/** After decisions that were not made on a card. */
function refilter() {
  addRowsFor();
  countKinds();
  filter();
}

/** Show what another tab has decided. */
function catchUp() {
  sync();
  if (addRowsFor()) refilter();
  else paint();
}

/** Every decision on a card or a selection comes through here. */
function apply(targets, changesOf, advances) {
  const wasUndecided = targets.some(isUndecided);
  const changed = decide(targets.flatMap(changesOf));
  isExported &&= !changed;
  if (targets.length > 1) say(`Changed ${counted(changed, "image")}. U undoes it.`);
  for (const item of targets) view.selected.delete(item);
  if (!advances) return paint();
  const isTarget = Set.prototype.has.bind(new Set(targets));
  const from = view.shown.findIndex(isTarget);
  const next = view.shown.findIndex(
    (item, at) => at > from && !isTarget(item) && (isUndecided(item) || !wasUndecided),
  );
  moveTo(next < 0 ? view.cursor : next);
}

function undoLast() {
  const changed = undo();
  if (!changed.length) return paint();
  isExported = false;
  if (addRowsFor(changed)) refilter();
  const isAbout = (item) => item.images.includes(changed[0]);
  const isAllOf = (item) => changed.every((image) => item.images.includes(image));
  if (!view.shown.some(isAbout) && changed.length === 1) filterAs({});
  const before = view.shown.findLastIndex((item, at) => at <= view.cursor && isAllOf(item));
  const at = before < 0 ? view.shown.findIndex(isAbout) : before;
  say(`Undone: ${changed.length > 1 ? counted(changed.length, "image") : images.path[changed[0]]}`);
  moveTo(at < 0 ? view.cursor : at);
}

function select(some, isOn = !some.every((item) => view.selected.has(item))) {
  for (const item of some) view.selected[isOn ? "add" : "delete"](item);
  paint();
}

/** Those already decided are left out, so that one action on a group overrules nothing. */
function selectGroup(group) {
  const undecided = group.members.filter(isUndecided);
  select(undecided.length ? undecided : group.members);
}

function setView(isGrid) {
  const item = currentItem();
  view.isGrid = isGrid;
  filter();
  if (!isGrid && view.shown.includes(item)) moveTo(view.shown.indexOf(item));
}

function exportFixes() {
  catchUp();
  const href = URL.createObjectURL(new Blob([writeFixes(decisions)], { type: "text/csv" }));
  element("a", { href, download: "fixes.csv" }).click();
  noteExport();
  isExported = true;
  say(`Exported ${counted(decisions.size, "row")}: ${tally()}.`);
}

async function importFixes(file) {
  try {
    const { fixes, unknown } = readFixes(new Uint8Array(await file.arrayBuffer()));
    const own = [...fixes].filter(([image, label]) => (decisionOf(image) ?? label) !== label);
    isExported &&= !fixes.size;
    decide(fixes);
    refilter();
    const parts = [
      `Imported ${counted(fixes.size, "decision")}. U undoes it.`,
      own.length && `They replace ${number(own.length)} that differed.`,
      unknown.length && `Left out, as not in this dataset: ${some(unknown)}.`,
      newClasses().length && `New classes: ${some(newClasses())}.`,
    ];
    say(parts.filter(Boolean).join(" "));
  } catch (error) {
    say(`Nothing was imported from ${file.name}: ${error.message}.`);
  }
}

async function copyPath(image) {
  try {
    await navigator.clipboard.writeText(images.path[image]);
    say(`Copied ${images.path[image]}`);
  } catch {
    say(`The browser does not let the page copy. Select the path: ${images.path[image]}`);
  }
}

function zoom() {
  if (currentItem() && !$("zoom").open) $("zoom").showModal();
  paint();
}

// An action gets `targets`, the items that it is for, and maybe an `image` or a `group` among them.
const onTargets =
  (changesOf) =>
  ({ targets, advances }) =>
    apply(targets, changesOf, advances);
const ACTIONS = {
  accept: onTargets(CHANGES.accept),
  keep: onTargets(CHANGES.keep),
  drop: onTargets(CHANGES.drop),
  clear: ({ targets }) => apply(targets, CHANGES.clear),
  pick: ({ targets, advances }) =>
    openPicker(targets, (label) =>
      apply(targets, (item) => CHANGES.relabel(item, label), advances),
    ),
  only: ({ targets, image, advances }) => apply(targets, (set) => keepOnly(set, image), advances),
  toggle: ({ targets, image }) =>
    apply(targets, () => [[image, decisionOf(image) === DROP ? null : DROP]]),
  copy: ({ image }) => copyPath(image),
  select: () => select([currentItem()]),
  group: ({ group = groupAtCursor() }) => selectGroup(group),
  deselect: () => select([...view.selected], false),
  zoom,
  undo: undoLast,
  previous: () => moveTo(view.cursor - 1),
  next: () => moveTo(view.cursor + 1),
  up: () => moveTo($("zoom").open ? view.cursor - 1 : lineFromCursor(-1)),
  down: () => moveTo($("zoom").open ? view.cursor + 1 : lineFromCursor(1)),
  pageUp: () => moveTo(view.cursor - Math.max(itemsInView().length, 1)),
  pageDown: () => moveTo(view.cursor + Math.max(itemsInView().length, 1)),
  first: () => moveTo(0),
  last: () => moveTo(Infinity),
  list: () => setView(false),
  grid: () => setView(true),
  view: () => setView(!view.isGrid),
  filters: () => $("kind").focus(),
  search: () => $("search").select(),
  reset: () => filterAs({}),
  lost: () => filterAs({ state: "lost" }),
  threshold: () => openThreshold(view.shown, (chosen) => apply(chosen, CHANGES.accept)),
  summary: openSummary,
  import: () => $("file").click(),
  export: exportFixes,
  help: () => $("help").showModal(),
  close: ({ dialog }) => dialog.close(),
};

// Only moves repeat while a key is held, and only what is in view can be acted on.
const ON_ITEMS = {
  a: "accept",
  k: "keep",
  c: "pick",
  d: "drop",
  x: "clear",
  p: "copy",
  z: "zoom",
  Enter: "zoom",
};
const SELECTING = { " ": "select", s: "group" };
const MOVES = {
  ArrowLeft: "previous",
  ArrowRight: "next",
  ArrowUp: "up",
  ArrowDown: "down",
  PageUp: "pageUp",
  PageDown: "pageDown",
};
const ON_PAGE = {
  Home: "first",
  End: "last",
  Escape: "deselect",
  g: "view",
  f: "filters",
  "/": "search",
  t: "threshold",
  w: "summary",
  i: "import",
  e: "export",
  "?": "help",
};

/** Say whether one of the targets can be seen. If none, bring the cursor and the window together. */
function areInView(targets) {
  if ($("zoom").open) return true;
  const seen = itemsInView();
  if (seen.some((item) => targets.includes(item))) return true;
  const isSelection = view.selected.has(targets[0]) && targets[0] !== currentItem();
  view.cursor = view.shown.indexOf(isSelection || !seen.length ? targets[0] : seen[0]);
  if (isSelection || !seen.length) reveal();
  paint();
  return false;
}

function onKey(event) {
  const { key: pressed, target } = event;
  const key = pressed.length > 1 ? pressed : pressed.toLowerCase();
  const isZoomed = $("zoom").open;
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  if (document.querySelector("dialog[open]:not(#zoom)")) return;
  if (target.matches("select, #search")) {
    if (key !== "Enter" && key !== "Escape") return;
    event.preventDefault();
    return $("list").focus({ preventScroll: true });
  }
  if (target.matches("button") && (key === " " || key === "Enter")) return;
  const isDigit = /^[1-9]$/.test(key);
  const onItems = isDigit ? "only" : (ON_ITEMS[key] ?? (isZoomed ? null : SELECTING[key]));
  const action = key === "u" ? "undo" : (onItems ?? MOVES[key] ?? (isZoomed ? null : ON_PAGE[key]));
  if (!action) return;
  event.preventDefault();
  if (event.repeat && !MOVES[key]) return;
  say();
  (isZoomed ? $("zoomed") : $("list")).focus({ preventScroll: true });
  if (isZoomed && action === "zoom") return $("zoom").close();
  if (!onItems && !MOVES[key]) return ACTIONS[action]({});
  const item = currentItem();
  if (!item || (isDigit && !(isSet(item) && key <= item.images.length))) return;
  const isForSelection =
    view.selected.size && !isZoomed && (action in CHANGES || action === "pick");
  const targets = isForSelection ? [...view.selected] : [item];
  if (areInView(targets)) {
    ACTIONS[action]({ targets, image: item.images[isDigit ? key - 1 : 0], advances: true });
  } else if (onItems) say("That was out of view, so nothing was done. Press the key again.");
}

function onClick(event) {
  const { target } = event;
  const [made, dialog] = [target.closest("article"), target.closest("dialog")];
  const action = target.closest("[data-action]")?.dataset.action;
  if (target === dialog || dialog?.id === "full") return dialog.close(); // the backdrop
  if (!action && !made) return;
  // By a double click's second half, another image may lie under the pointer.
  if (event.detail > 1 && (action in CHANGES || action === "only" || action === "toggle")) return;
  // A button that kept the focus would be pressed again by Space.
  if (event.detail || made) (dialog ? $("zoomed") : $("list")).focus({ preventScroll: true });
  if (action || target.matches("img, input")) say();
  const [before, image] = [view.cursor, Number(target.closest("[data-image]")?.dataset.image)];
  if (made) view.cursor = view.shown.indexOf(made.item);
  if (action) {
    const targets = made ? [made.item] : [...view.selected];
    const group = target.closest("h2")?.group;
    ACTIONS[action]({ targets, image, group, dialog, advances: dialog === $("zoom") });
  } else if (target.matches("input, .tile, .tile *")) {
    const [low, high] = [Math.min(before, view.cursor), Math.max(before, view.cursor)];
    if (event.shiftKey) select(view.shown.slice(low, high + 1), true);
    else select([made.item]);
  } else if (target.matches("dialog img")) {
    $("full").replaceChildren(picture(image, true));
    $("full").showModal();
  } else if (target.matches("img")) zoom();
  paint();
}

function listen() {
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", onClick);
  for (const id of FILTERS) {
    // Typing a name changes a list at each letter, so only the mouse may end the choice.
    let isTyping = false;
    $(id).onkeydown = () => {
      isTyping = true;
    };
    $(id).onpointerdown = () => {
      isTyping = false;
    };
    $(id).addEventListener(id === "search" ? "input" : "change", () => {
      if (!isTyping && id !== "search") $("list").focus({ preventScroll: true });
      say();
      filter();
    });
  }
  $("file").onchange = async () => {
    if ($("file").files.length) await importFixes($("file").files[0]);
    $("file").value = "";
  };
  addEventListener("storage", catchUp);
  addEventListener("pageshow", (event) => {
    catchUp();
    if (event.persisted) filterAsAddress();
  });
  addEventListener("hashchange", filterAsAddress);
  addEventListener("scroll", fillWindow, { passive: true });
  addEventListener("resize", fillWindow);
  addEventListener("DOMContentLoaded", () => addPictures()); // what is still missing is a file
  addEventListener("beforeunload", (event) => {
    if (!status.isSaved && !isExported) event.preventDefault();
  });
}

history.scrollRestoration = "manual";
$("kind").append(...Object.keys(KINDS).map((kind) => new Option("", kind)));
for (const [id, names] of Object.entries({ class: classes, domain: domains })) {
  for (const name of names) $(id).append(new Option(name, name));
}
load();
addItems();
addRowsFor();
countKinds();
listen();
filterAsAddress();
