// The forms with which the user approves a call, or answers a tool's question.
//
// Each takes `decide`, which sends the body of a decision. The gateway checks an answer against its schema, so the
// fields only help the user to write one.

import { element, parseJson, say } from "./dom.js";

const INPUT_TYPES = { email: "email", uri: "url", date: "date" };

export function approvalForm(decide) {
  const reason = Object.assign(element("input"), { placeholder: "Reason to deny (optional)", ariaLabel: "Reason to deny" });
  const deny = () => ({ approve: false, ...(reason.value.trim() && { reason: reason.value.trim() }) });
  const approve = Object.assign(element("button", "primary", "Approve"), { type: "button" });
  const choices = element("div", "choices", reason, element("button", "quiet", "Deny"), approve);
  const { form, send } = decisionForm(decide, element("p", "", "This call needs your approval."), choices);
  // Enter in the reason's field denies.
  form.addEventListener("submit", () => send(deny));
  approve.onclick = () => send(() => ({ approve: true }));
  return form;
}

export function questionForm({ question, schema }, decide) {
  const answer = inputFor(schema ?? { type: "string" });
  const decline = Object.assign(element("button", "quiet", "Decline"), { type: "button" });
  const choices = element("div", "choices", decline, element("button", "primary", "Answer"));
  const { form, send } = decisionForm(decide, element("p", "", question), ...answer.nodes, choices);
  form.addEventListener("submit", () => send(() => ({ answer: answer.read() })));
  decline.onclick = () => send(() => ({ approve: false }));
  return form;
}

/** The form stays disabled once its decision is taken, until the reply's own event takes it away. */
function decisionForm(decide, ...content) {
  const fields = element("fieldset", "", ...content);
  const problem = Object.assign(element("p", "failure"), { role: "alert", hidden: true });
  const form = element("form", "", fields, problem);
  form.addEventListener("submit", (event) => event.preventDefault());

  async function send(decision) {
    fields.disabled = true;
    say(problem, "");
    try {
      await decide(decision());
    } catch (error) {
      say(problem, error instanceof SyntaxError ? `That is not JSON: ${error.message}` : error.message);
      fields.disabled = false;
    }
  }
  return { form, send };
}

/** The fields for a whole answer: one for each property of an object, or else a single one. */
function inputFor(schema) {
  const resolve = (part) => ({ ...schema.$defs?.[part?.$ref?.split("/").at(-1)], ...part });
  if (!schema.properties) {
    const { node, read } = field("Your answer", schema, true);
    return { nodes: [node], read };
  }
  const fields = Object.entries(schema.properties).map(([name, property]) => {
    const choices = property.anyOf?.filter((choice) => choice.type !== "null");
    const own = choices?.length === 1 ? { ...resolve(choices[0]), ...property, anyOf: null } : resolve(property);
    return { name, ...field(property.title ?? name, own, schema.required?.includes(name)) };
  });
  const read = () => Object.fromEntries(fields.map(({ name, read }) => [name, read()]));
  return { nodes: fields.map(({ node }) => node), read };
}

/** A labelled control. Its `read` gives `undefined` where it was left empty. */
function field(label, schema, isRequired) {
  const { control, parse } = controlFor(schema);
  control.required = Boolean(isRequired);
  if (!isRequired) control.placeholder ||= "Optional";
  const hint = schema.description ? [element("small", "", schema.description)] : [];
  const read = () => (control.value === "" ? undefined : parse(control.value));
  const name = Object.assign(element("span", "", label), { title: label });
  return { node: element("label", "field", name, control, ...hint), read };
}

function controlFor(schema) {
  const choices = choicesOf(schema);
  if (choices) {
    const options = choices.map(({ label, value }, index) => new Option(label, index, false, value === schema.default));
    return { control: element("select", "", new Option("Choose…", ""), ...options), parse: (index) => choices[index].value };
  }
  if (schema.type === "string") {
    const properties = { type: INPUT_TYPES[schema.format] ?? "text", value: schema.default ?? "" };
    return { control: Object.assign(element("input"), properties), parse: String };
  }
  const value = schema.default == null ? "" : JSON.stringify(schema.default);
  if (schema.type === "integer" || schema.type === "number") {
    const properties = { type: "number", step: schema.type === "integer" ? 1 : "any", value };
    const parse = (text) => (/^-?[1-9]\d*$/.test(text) ? parseJson(text) : Number(text));
    return { control: Object.assign(element("input"), properties), parse };
  }
  return { control: Object.assign(element("textarea"), { placeholder: "JSON", value }), parse: parseJson };
}

function choicesOf(schema) {
  if (schema.type === "boolean") {
    return [
      { label: "Yes", value: true },
      { label: "No", value: false },
    ];
  }
  const listed = schema.enum?.map((value) => ({ const: value })) ?? schema.oneOf ?? schema.anyOf;
  if (!listed?.every((choice) => choice.const !== undefined)) return;
  return listed.map(({ title, const: value }) => ({
    label: title ?? (typeof value === "string" ? value : JSON.stringify(value)),
    value,
  }));
}
