// The page holds no labels of its own: it shows one as saved only when the server has said so.
// Names are always set through textContent, so they stay text.

const COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#999933", "#882255", "#8877DD", "#777777"];
const DIGITS = "1234567890";
const LARGEST_TILE = 280;
const SMALLEST_TILE = 96;
const VIEWS = {
  suggested: { hint: "Correct the wrong guesses, then accept the rest. Arrows move.", empty: "Every image has an answer." },
  like: { hint: "The unlabelled images most like the one you chose.", empty: "Every image has an answer." },
  suspects: { hint: "Grouped by your label, which the model doubts.", empty: "No label looks wrong." },
  unfamiliar: { hint: "Unlike the labelled images. Is a class missing?", empty: "No image looks unfamiliar." },
};

const $ = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (name) => $(`template#${name}`).content.firstElementChild.cloneNode(true);
const percent = (share) => `${Math.round(100 * share)}%`;

let classes = []; // [name, count]
let file = "";
let grid = { view: "suggested", items: [], at: 0 };
const history = []; // for undo: the change's number, its grid, and its items as they were
let queue = Promise.resolve();
let estimates = 0;

// Talking to the server

async function ask(path, body) {
  const posting = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? posting : {}).catch(() => {
    throw new Error("featcache label has stopped, so that was not saved. Start it again, and open its new address.");
  });
  const reply = await response.json().catch(() => ({ error: `The server said ${response.status}.` }));
  if (!response.ok) throw new Error(reply.error);
  if (reply.classes) showProgress(reply);
  return reply;
}

// One action at a time, in the order of the keys, however fast they come.
function inTurn(action) {
  queue = queue.then(action).catch((error) => say(error.message, true)).finally(show);
}

async function load(view, row) {
  $("#grid").classList.add("waiting");
  const { items } = await ask(row === undefined ? `grid/${view}` : `grid/${view}/${row}`)
    .finally(() => $("#grid").classList.remove("waiting"));
  const place = (item) => classes.findIndex(([name]) => name === proposal(item));
  items.sort((a, b) => place(a) - place(b));
  setGrid({ view, items, at: 0 });
  estimate();
}

async function record(answers) { // a Map from item to label, or to null for "can't tell"
  const items = [...answers.keys()];
  const byRow = (value) => Object.fromEntries(items.map((item) => [item.row, value(item)]));
  const { change } = await ask("answers", { labels: byRow((item) => answers.get(item)), seen: byRow((item) => item.label) });
  history.push({ change, grid, at: grid.at, before: items.map((item) => [item, item.label, item.answered]) });
  for (const item of items) Object.assign(item, { label: spelled(answers.get(item)), answered: true });
  say(`Saved ${items.length === 1 ? "1 answer" : `${items.length} answers`} in ${file}.`);
}

async function estimate() {
  const turn = ++estimates;
  $("#accuracy").classList.add("stale");
  const { accuracy } = await ask("accuracy").catch(() => ({}));
  if (turn !== estimates) return;
  $("#accuracy").classList.remove("stale");
  $("#scale").hidden = !accuracy;
  $("#estimate").textContent = accuracy ? `${percent(accuracy.value)} (${percent(accuracy.low)} to ${percent(accuracy.high)})` : "Not yet known";
  $("#basis").textContent = accuracy
    ? `95% interval, from the ${accuracy.images} labelled images that were offered at random.`
    : "A quarter of each grid is random. Two grids give a first estimate.";
  if (!accuracy) return;
  Object.assign($("#interval").style, { left: percent(accuracy.low), right: percent(1 - accuracy.high) });
  $("#point").style.left = percent(accuracy.value);
}

// What the user can do

const current = () => grid.items[grid.at];
const proposal = (item) => (item.group ??= item.label || item.guess);
const waiting = () => grid.items.filter((item) => !item.answered && proposal(item) && !item.broken);

function spelled(label) {
  const typed = (label ?? "").trim().split(/\s+/).join(" ").normalize();
  const names = classes.map(([name]) => name);
  return names.includes(label) ? label : names.find((name) => name.toLowerCase() === typed.toLowerCase()) ?? typed;
}

async function answer(label) {
  if (!current()) return;
  await record(new Map([[current(), label]]));
  move(1);
}

function move(steps) {
  grid.at = Math.max(0, Math.min(grid.items.length - 1, grid.at + steps));
}

function moveRow(direction) {
  if (!current()) return;
  const from = current().tile.getBoundingClientRect();
  const distance = ({ tile }) => {
    const { top, left } = tile.getBoundingClientRect();
    const ahead = direction * (top - from.top);
    return ahead > 1 ? 1000 * ahead + Math.abs(left - from.left) : Infinity;
  };
  const distances = grid.items.map(distance);
  if (Math.min(...distances) < Infinity) grid.at = distances.indexOf(Math.min(...distances));
}

const ACTIONS = {
  suggested: () => load("suggested"),
  suspects: () => load("suspects"),
  unfamiliar: () => load("unfamiliar"),
  like: () => current() && load("like", current().row),
  agree: () => current() && proposal(current()) && answer(proposal(current())),
  skip: () => answer(null),
  enlarge: () => { $("#large").hidden = !$("#large").hidden; },
  shrink: () => { $("#large").hidden = true; },
  left: () => move(-1),
  right: () => move(1),
  up: () => moveRow(-1),
  down: () => moveRow(1),
  choose() {
    if (!current()) return;
    $("#chooser input").value = "";
    $("#chooser").showModal();
  },
  async acceptRest() {
    // A guess becomes a label only for an image that has been on the screen.
    if (!$("#large").hidden) return ACTIONS.shrink();
    const unseen = waiting().findLast((item) => !item.seen || !item.loaded);
    if (unseen) {
      grid.at = grid.items.indexOf(waiting().find((item) => !item.seen) ?? unseen);
      return say("Look at these too, then press Enter again.");
    }
    if (waiting().length) await record(new Map(waiting().map((item) => [item, proposal(item)])));
    await load(grid.view === "like" ? "suggested" : grid.view);
  },
  async undo() {
    const last = history.pop();
    if (!last) return say("There is nothing to undo.");
    await ask("undo", { change: last.change });
    for (const [item, label, answered] of last.before) Object.assign(item, { label, answered });
    setGrid(Object.assign(last.grid, { at: last.at }));
    say("Undone.");
    estimate();
  },
  async save() {
    say("Fitting and predicting…");
    say(`Wrote ${(await ask("save", {})).written.join(" and ")}, beside ${file}.`);
  },
};

const KEYS = {
  g: "suggested", w: "suspects", f: "unfamiliar", m: "like", a: "agree", x: "skip", n: "choose", z: "undo", s: "save",
  " ": "enlarge", escape: "shrink", enter: "acceptRest", arrowleft: "left", arrowright: "right", arrowup: "up", arrowdown: "down",
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && key !== "z";
  const pressesButton = event.target.matches("button:focus-visible") && (key === "enter" || key === " ");
  if ($("#chooser").open || isShortcut || pressesButton) return;
  const chosen = classes[DIGITS.indexOf(key)];
  const action = chosen ? () => answer(chosen[0]) : ACTIONS[KEYS[key]];
  if (!action) return;
  event.preventDefault();
  // A key that is held down, or pressed before the next grid is there, must not label anything.
  const tooEarly = $("#grid").classList.contains("waiting") || (event.repeat && !key.startsWith("arrow"));
  if (!tooEarly) inTurn(action);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (event.detail) button?.blur(); // or the next Enter would press it again
  if (button && event.detail < 2) inTurn(ACTIONS[button.dataset.action]);
});
$("#large").addEventListener("click", () => inTurn(ACTIONS.shrink));
$("#chooser form").addEventListener("submit", () => {
  const typed = $("#chooser input").value;
  inTurn(() => answer(typed));
});

// Drawing

const onScreen = new IntersectionObserver((entries) => {
  for (const { target, intersectionRatio } of entries) target.item.seen ||= intersectionRatio > 0.7;
}, { threshold: 0.75 });

function say(text, failed = false) {
  $("#status").textContent = text;
  $("#status").classList.toggle("failed", failed);
}

function colour(element, label) {
  const at = classes.findIndex(([name]) => name === label);
  element.style.setProperty("--colour", at < 0 ? "#888" : COLOURS[at % COLOURS.length]);
}

function showProgress(reply) {
  ({ classes, file } = reply);
  $("#name").textContent = reply.name;
  $("#left").textContent = `${reply.left.toLocaleString("en")} unlabelled`;
  $("#names").replaceChildren(...classes.map(([name]) => new Option(name)));
  $("#classes").replaceChildren(...classes.map(([name, count], at) => {
    const button = fromTemplate("class");
    $("span", button).textContent = button.title = name;
    $("b", button).textContent = count;
    $("kbd", button).textContent = DIGITS[at] ?? "";
    colour(button, name);
    button.addEventListener("click", () => inTurn(() => answer(name)));
    return button;
  }));
}

function tileOf(item, at) {
  const tile = Object.assign(fromTemplate("tile"), { item, title: item.path });
  const image = Object.assign($("img", tile), { src: `picture/${item.row}/small` });
  image.addEventListener("load", () => { item.loaded = true; });
  image.addEventListener("error", () => { item.broken = true; show(); });
  tile.addEventListener("click", () => inTurn(() => { grid.at = at; }));
  tile.addEventListener("dblclick", () => inTurn(ACTIONS.enlarge));
  onScreen.observe(tile);
  return (item.tile = tile);
}

function setGrid(next) {
  grid = next;
  onScreen.disconnect();
  const tiles = grid.items.map(tileOf);
  const groups = [...Map.groupBy(tiles, ({ item }) => proposal(item))].map(([label, own]) => {
    const group = fromTemplate("group");
    $("h2", group).textContent = $("h2", group).title = label || "no guess yet";
    $("div", group).append(...own);
    colour(group, label);
    return group;
  });
  $("#grid").replaceChildren(...groups);
  fitToScreen();
  $("#grid").dataset.empty = VIEWS[grid.view].empty;
  $("#hint").textContent = VIEWS[grid.view].hint;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = tab.dataset.action === grid.view;
}

// The largest tiles with which the whole grid is in view.
function fitToScreen() {
  const main = $("#grid");
  for (let side = LARGEST_TILE; side >= SMALLEST_TILE; side -= 4) {
    main.style.setProperty("--tile", `${side}px`);
    if (main.scrollHeight <= main.clientHeight) break;
  }
  main.scrollTop = 0;
}

function caption(item) {
  if (item.answered) return item.label ? `✓ ${item.label}` : "can’t tell";
  if (item.broken) return "cannot be read";
  return item.label ? `${item.guess}?` : "";
}

function show() {
  for (const item of grid.items) {
    const { tile } = item;
    $("figcaption", tile).textContent = caption(item);
    colour(tile, item.answered ? item.label : item.guess);
    tile.classList.toggle("answered", Boolean(item.answered));
    tile.classList.toggle("skipped", Boolean(item.answered && !item.label));
    tile.classList.toggle("current", item === current());
  }
  const count = waiting().length;
  const what = grid.view === "suspects" ? `Keep ${count} as labelled` : `Accept ${count} as guessed`;
  $("#accept span").textContent = count ? what : "Next images";
  current()?.tile.scrollIntoView({ block: "nearest" });
  $("#large").hidden ||= !current();
  if ($("#large").hidden) return;
  // A fresh element, so that the last picture never stands under this one's name.
  const source = `picture/${current().row}/large`;
  if (!$("#large img").src.endsWith(source)) $("#large img").replaceWith(Object.assign(new Image(), { src: source }));
  $("#large strong").textContent = current().answered ? caption(current()) : proposal(current()) && `${proposal(current())}?`;
  $("#large span").textContent = current().path;
}

addEventListener("resize", fitToScreen);
inTurn(ACTIONS.suggested);
