// The tab that steps through each autograd.Function.

function functionsTab(app) {
  const { functions } = app.data;
  if (!functions.length) return hint("The compiled code calls no autograd.Function of yours.");
  const body = h("div");
  const draw = ({ state, steps, links }) => {
    const page = h("div", { class: "page" });
    const titles = steps.map(([title], at) => `${at + 1}. ${title}`);
    // The one place that takes markup: view/markup.py made it, and escaped each text.
    const turn = (title) => (page.innerHTML = steps[titles.indexOf(title)][1]);
    turn(titles[0]);
    refill(
      body,
      h("p", { class: "links" }, h("span", {}, `It is ${state}.`), links.map(([phase, place]) => link(`Show its ${phase} in the graph`, () => app.jump(...place)))),
      switcher("Step", titles, titles[0], turn),
      page,
    );
  };
  draw(functions[0]);
  return [h("div", { class: "tools" }, chooser("Function", functions.map((each) => [each, each.title]), functions[0], draw)), body];
}
