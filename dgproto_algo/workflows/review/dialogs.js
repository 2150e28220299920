// The class picker, the threshold and the summary of the export.

import {
  $,
  classes,
  content,
  counted,
  DROP,
  domains,
  earlierFixes,
  element,
  givenLabel,
  images,
  loosely,
  number,
  some,
} from "./dataset.js";
import { decisionOf, decisions, isClass } from "./decisions.js";
import { acceptable, isLost, isSet, stateOfImage } from "./items.js";

export const newClasses = () => [...new Set(decisions.values())].filter((v) => v && !isClass(v));

/** Return the names that hold all the typed words: an equal one first, then by where they match. */
function matching(names, typed) {
  const key = loosely(typed);
  const rank = (name) =>
    name === typed ? -2 : loosely(name) === key ? -1 : Number(!loosely(name).startsWith(key));
  return names
    .filter((name) => key.split(" ").every((word) => loosely(name).includes(word)))
    .sort((first, second) => rank(first) - rank(second));
}

/** The classes of the neighbours come first. Enter takes the marked one. */
export function openPicker(targets, choose) {
  const near = targets.length === 1 && !isSet(targets[0]) ? targets[0].neighbours : [];
  const names = [...new Set([...near.map(givenLabel), ...classes, ...newClasses()])];
  const [input, list] = [$("pick"), $("choices")];
  let marked = -1;
  function mark(at) {
    list.children[marked]?.classList.remove("marked");
    marked = Math.min(at, list.children.length - 1);
    list.children[marked]?.classList.add("marked");
    list.children[marked]?.scrollIntoView({ block: "nearest" });
  }
  function choice(name) {
    const onclick = () => {
      $("picker").close();
      choose(name);
    };
    return element("button", { tabIndex: -1, onclick }, name);
  }
  input.oninput = () => {
    list.replaceChildren(...matching(names, input.value).map(choice));
    mark(input.value.trim() ? 0 : -1);
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    if (step === undefined || event.isComposing) return;
    event.preventDefault();
    if (step) mark(Math.max(marked + step, 0));
    else list.children[marked]?.click();
  };
  input.value = "";
  input.oninput();
  $("picker").showModal();
}

export function openThreshold(shown, accept) {
  const [input, slider, confirm] = [$("above"), $("slider"), $("confirm")];
  const chosen = () => (input.validity.valid ? acceptable(shown, input.valueAsNumber) : []);
  input.oninput = () => {
    slider.value = input.value;
    confirm.textContent = `Accept ${counted(chosen().length, "suggestion")}`;
    confirm.disabled = !chosen().length;
  };
  slider.oninput = () => {
    input.value = slider.value;
    input.oninput();
  };
  $("threshold").onsubmit = () => accept(chosen());
  input.oninput();
  $("threshold").showModal();
  input.select();
}

export function tally() {
  const counts = { relabelled: 0, dropped: 0, kept: 0 };
  for (const image of decisions.keys()) counts[stateOfImage(image)]++;
  return Object.entries(counts)
    .map(([state, count]) => `${number(count)} ${state}`)
    .join(", ");
}

export function lostText() {
  const lost = content.sets.filter(isLost).length;
  return lost ? `No copy is left of ${counted(lost, "duplicated image")}.` : "";
}

/** Say what training with the exported file would see, against the data as given. */
export function openSummary() {
  const sizes = new Map([...classes, ...newClasses()].map((name) => [name, [0, 0]]));
  const leftDomains = new Set();
  for (const image of images.id.keys()) {
    const label = decisionOf(image) ?? givenLabel(image);
    sizes.get(givenLabel(image))[0]++;
    if (label === DROP) continue;
    sizes.get(label)[1]++;
    leftDomains.add(images.domain[image]);
  }
  const named = (what, names) => names.length > 0 && `${what}: ${some(names)}.`;
  const emptied = classes.filter((name) => sizes.get(name)[0] && !sizes.get(name)[1]);
  const warnings = [
    lostText(),
    named("New classes", newClasses()),
    named("Classes left without an image", emptied),
    named(
      "Training refuses domains left without an image",
      domains.filter((_, domain) => !leftDomains.has(domain)),
    ),
  ];
  const changed = [...earlierFixes].filter(([image, fix]) => decisionOf(image) !== fix).length;
  const lines = [
    `fixes.csv will have ${counted(decisions.size, "row")}: ${tally()}.`,
    earlierFixes.size &&
      `Of ${counted(earlierFixes.size, "earlier fix", "earlier fixes")}, you changed or took back ${number(changed)}.`,
    "An undecided image keeps its given label.",
  ];
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = [...sizes]
    .filter(([, [before, after]]) => before !== after)
    .map(([name, counts]) => line("td", [name, ...counts.map(number)]));
  $("effects").replaceChildren(
    ...lines.filter(Boolean).map((each) => element("p", {}, each)),
    ...warnings.filter(Boolean).map((each) => element("p", { className: "warning" }, each)),
    element("table", { hidden: !rows.length }, line("th", ["Class", "Given", "Fixed"]), ...rows),
  );
  $("summary").showModal();
}
