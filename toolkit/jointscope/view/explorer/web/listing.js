// The code that the Graphs tab shows in place of a graph: FX's, or Inductor's with a kernel's lines marked.
import { h, refill } from "./dom.js";

// Each kind of code that a graph has. `stage` picks Inductor's code for forward or for backward.
export function codeOf(graph, stage) {
  const { code, listings } = graph.region;
  const own = [stage, graph.stage].find((each) => Object.hasOwn(code, each));
  const inductor = own ? code[own] : [code.forward, code.backward].filter(Boolean).join("\n\n");
  return new Map(Object.entries({ "FX code": listings[graph.stage], "Inductor code": inductor }).filter(([, text]) => text));
}

// The number of the line that defines a kernel, or 0 for a library's, which Inductor's code only calls.
export function definitionOf(code, kernel) {
  const at = code.indexOf(`\n${kernel} = `);
  return at < 0 ? 0 : code.slice(0, at).split("\n").length + 1;
}

export function drawListing(element, text, marked) {
  const lines = text.split("\n").map((line, at) => (marked.includes(at + 1) ? [h("mark", {}, line), "\n"] : `${line}\n`));
  refill(element, lines).normalize();
  element.scrollTo(0, (element.querySelector("mark")?.offsetTop ?? 0) - element.clientHeight / 3);
}
