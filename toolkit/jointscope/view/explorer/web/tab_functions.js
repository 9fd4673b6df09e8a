// The Functions tab, which steps through each custom autograd.Function.
import { chooser, h, link, refill, switcher } from "./dom.js";

export function functionsTab(app) {
  const { functions } = app.data;
  const body = h("div");
  const draw = ({ state, steps, links }) => {
    const page = h("div", { class: "page" });
    const titles = steps.map(([title], at) => `${at + 1}. ${title}`);
    // The only use of innerHTML. Python wrote this markup, and escaped all text in it.
    const showStep = (title) => (page.innerHTML = steps[titles.indexOf(title)][1]);
    const first = titles[app.place.page - 1] ?? titles[0];
    showStep(first);
    refill(
      body,
      h("p", { class: "links" }, h("span", {}, `It is ${state}.`), links.map(([phase, place]) => link(`Show its ${phase} in the graph`, () => app.jump(...place)))),
      switcher("Step", titles, first, (title) => (app.note({ page: titles.indexOf(title) + 1 }), showStep(title))),
      page,
    );
  };
  const chosen = functions[+app.place.function] ?? functions[0];
  const choose = (each) => (app.note({ function: functions.indexOf(each) }), draw(each));
  draw(chosen);
  return [h("div", { class: "tools" }, chooser("Function", functions, chosen, choose, (each) => each.title)), body];
}
