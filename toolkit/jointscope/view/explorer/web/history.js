// Where the user has been. A place is all that the explorer shows, as an object of strings such as
// {tab: "Graphs", stage: "joint", node: "addmm_2"}. Both histories call `onTravel` after Back and Forward.

const SETTLE_MS = 150;
const placeInAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// The browser's history, for the exported page. The place is the fragment of the address.
export class PageHistory {
  constructor() {
    this.place = placeInAddress();
    this.onTravel = () => {};
    addEventListener("popstate", () => {
      clearTimeout(this.pending);
      this.place = placeInAddress();
      this.onTravel();
    });
  }

  push(place) {
    this.write("replaceState");
    this.place = place;
    this.write("pushState");
  }

  // Browsers limit how often a page may change its address, and a drag would pass that limit.
  replace(place) {
    this.place = place;
    clearTimeout(this.pending);
    this.pending = setTimeout(() => this.write("replaceState"), SETTLE_MS);
  }

  write(method) {
    clearTimeout(this.pending);
    history[method](null, "", new URL(`#${new URLSearchParams(this.place)}`, location.href));
  }
}

// A widget's own history, since the browser's belongs to the notebook.
export class WidgetHistory {
  constructor() {
    this.places = [{}];
    this.at = 0;
    this.onTravel = () => {};
  }

  get place() {
    return this.places[this.at];
  }

  push(place) {
    this.places.splice(++this.at, Infinity, place);
  }

  replace(place) {
    this.places[this.at] = place;
  }

  canTravel(by) {
    return this.at + by in this.places;
  }

  travel(by) {
    if (!this.canTravel(by)) return;
    this.at += by;
    this.onTravel();
  }
}
