// What the user chooses for the next request: the model, its tools, and the panel of settings.

import { button, byId, memory, morph, onAction } from "./dom.js";

const DEFAULTS = {
  model: "",
  tools: [],
  // A small model seldom calls a tool by itself.
  mustCall: true,
  colour: true,
  system: "",
  temperature: "0.4",
  length: "",
  thinking: "",
};
const SWITCHES = { "must-call": "mustCall", colour: "colour" };
const FIELDS = ["system", "temperature", "length", "thinking"];

const choices = { ...DEFAULTS, ...memory.get("choices", {}) };
/** The models that have a worker. */
let served = [];
/** The tools that each model was last seen with, so that they stay while its worker is replaced. */
const toolsOf = new Map();

const currentModel = () => choices.model || served[0] || "";
const offeredTools = () => toolsOf.get(currentModel()) ?? [];
const chosenTools = () => offeredTools().filter((tool) => choices.tools.includes(tool));

/** Fires "change" when the user chooses another model. */
export const modelChanges = new EventTarget();

export function showModels(models) {
  served = models.map(({ id }) => id);
  for (const { id, tools } of models) toolsOf.set(id, tools);
  show();
}

/** Why the next question may get no answer, if there is a reason. A chat never moves to another model by itself. */
export function modelNotice() {
  if (!currentModel()) return "No worker is running yet.";
  if (served.includes(currentModel())) return "";
  return `No worker serves ${currentModel()} now.${served.length ? " Wait for one, or choose another model." : ""}`;
}

/** The next request's {system, options}. If a setting is out of range, this points at it and returns nothing. */
export function requestOptions() {
  if (!byId("settings").checkValidity()) {
    showPanel(true);
    byId("settings").reportValidity();
    return;
  }
  choose({ model: currentModel() });
  const plugins = chosenTools();
  const options = {
    model: currentModel() || null,
    plugins,
    ...(plugins.length && choices.mustCall && { tool_choice: "required" }),
    ...(choices.temperature && { temperature: Number(choices.temperature) }),
    ...(choices.length && { max_tokens: Number(choices.length) }),
    ...(choices.thinking && { reasoning_effort: choices.thinking }),
  };
  return { system: choices.system.trim().toWellFormed(), options };
}

export function forgetChoices() {
  toolsOf.clear();
  served = [];
  choose(DEFAULTS);
  fillPanel();
}

function choose(changes) {
  memory.set("choices", Object.assign(choices, changes));
  show();
}

function show() {
  const names = served.includes(currentModel()) ? served : [currentModel(), ...served];
  const label = (name) => (served.includes(name) ? name : name ? `${name} (no worker)` : "No model");
  const options = names.map((name) => new Option(label(name), name));
  morph(byId("model"), options);
  if (byId("model").value !== currentModel()) byId("model").value = currentModel();

  morph(byId("tools"), offeredTools().map(toolButton));
  byId("must-call").parentNode.hidden = !chosenTools().length;
  for (const [id, name] of Object.entries(SWITCHES)) byId(id).checked = choices[name];
  byId("turns").classList.toggle("coloured", choices.colour);
  const isChanged = FIELDS.some((name) => choices[name] !== DEFAULTS[name]);
  byId("show-settings").classList.toggle("changed", isChanged);
}

function toolButton(name) {
  const properties = { title: "Let the model use this tool", ariaPressed: choices.tools.includes(name) };
  return Object.assign(button(name, "tool"), properties);
}

function fillPanel() {
  for (const name of FIELDS) byId(name).value = choices[name];
}

function showPanel(isShown) {
  byId("settings").hidden = !isShown;
  byId("show-settings").ariaExpanded = isShown;
}

export function start() {
  byId("model").onchange = () => {
    choose({ model: byId("model").value });
    modelChanges.dispatchEvent(new Event("change"));
  };
  onAction(byId("tools"), "tool", ({ textContent: name }) => {
    const others = choices.tools.filter((tool) => tool !== name);
    choose({ tools: choices.tools.includes(name) ? others : [...others, name] });
  });
  for (const [id, name] of Object.entries(SWITCHES)) byId(id).onchange = () => choose({ [name]: byId(id).checked });
  for (const name of FIELDS) byId(name).oninput = () => choose({ [name]: byId(name).value });
  byId("show-settings").onclick = () => showPanel(byId("settings").hidden);
  byId("settings").onkeydown = ({ key }) => {
    if (key !== "Escape") return;
    showPanel(false);
    byId("show-settings").focus();
  };
  fillPanel();
  show();
}
