// The panel that always shows the last run's accuracy estimate, and links to its files and to the exports.

import { fetchJson, getAuthenticatedUrl } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";

/** @typedef {{value: number, low: number, high: number}} Estimate A percentage and its confidence interval. */

/**
 * @typedef {object} ResultsStatus The part of a status poll that describes the results.
 * @property {string | null} revision Changes with each finished run. Null if there is none.
 * @property {string} outdatedReason Why a run would now give other results. Empty if it would not.
 * @property {{name: string, isOutdated: boolean}[]} exports The newest first.
 */

/**
 * @typedef {object} RunResults
 * @property {string[]} fileNames The result files that exist.
 * @property {[string, Estimate][]} overallRows Empty if there is no estimate.
 * @property {[string, Estimate | null][]} classRows The IoU of each class, the weakest first.
 * @property {string[]} paragraphs What the estimate rests on, or why there is none.
 */

const MAX_CLASS_ROW_COUNT = 200;
/** The result files that get a link, and its text. */
const FILE_TITLES = { "report.html": "Report", "areas.csv": "Areas" };

export class ResultsPanel {
  /** @type {RunResults | null} */
  #results = null;
  #revision = null;
  #renderedLinkState = "";

  /** @param {ResultsStatus} status */
  async showStatus({ revision, outdatedReason, exports }) {
    if (revision !== this.#revision) {
      this.#results = await fetchJson("results");
      this.#revision = revision;
      renderEstimate(this.#results);
    }
    getElement("results").hidden = revision === null && exports.length === 0;
    getElement("results").classList.toggle("outdated", Boolean(outdatedReason));
    getElement("results-status").dataset.status = outdatedReason ? "pending" : "success";
    getElement("results-status").hidden = revision === null;
    setText(getElement("results-status"), outdatedReason ? "Out of date" : "Up to date");
    setText(getElement("outdated-reason"), outdatedReason && `${outdatedReason} Press Run on all.`);
    // The links contain the access token, which changes when the server is restarted.
    const linkState = JSON.stringify([revision, exports, getAuthenticatedUrl("")]);
    if (linkState !== this.#renderedLinkState) this.#renderLinks(exports);
    this.#renderedLinkState = linkState;
  }

  #renderLinks(exports) {
    const fileNames = Object.keys(FILE_TITLES).filter((name) => this.#results?.fileNames.includes(name));
    const links = fileNames.map((name) => createLink(`results/${name}`, FILE_TITLES[name]));
    if (this.#revision !== null) links.push(createLink("results/masks", "Masks"));
    getElement("result-links").replaceChildren(...links);
    const items = exports.map(({ name, isOutdated }) => {
      const item = createElement("li", {}, createLink(`exports/${encodeURIComponent(name)}`, name));
      if (isOutdated) item.append(createElement("span", { className: "warning" }, " out of date"));
      return item;
    });
    getElement("exports").replaceChildren(...items);
  }
}

/** Create a link that opens the report in a new tab, or downloads any other file. */
function createLink(path, text) {
  const properties = path.endsWith(".html") ? { target: "_blank" } : { download: "", title: `Download ${text}` };
  return createElement("a", { href: getAuthenticatedUrl(path), ...properties }, text);
}

/** @param {RunResults} results */
function renderEstimate({ overallRows, classRows, paragraphs }) {
  const rows = [...overallRows, ...classRows.slice(0, MAX_CLASS_ROW_COUNT)].map(([title, estimate]) => {
    const valueCell = createElement("td", {}, estimate ? `${estimate.value.toFixed(1)}% ` : "too few masks");
    if (estimate) valueCell.append(createElement("small", {}, `(${estimate.low.toFixed()} to ${estimate.high.toFixed()})`));
    return createElement("tr", {}, createElement("td", { className: "truncated", title }, title), valueCell);
  });
  getElement("estimate").replaceChildren(...rows);
  getElement("estimate-advice").hidden = rows.length > 0;
  getElement("estimate-title").textContent = rows.length > 0 ? "About this estimate" : "No accuracy estimate yet";
  getElement("estimate-notes").replaceChildren(...paragraphs.map((text) => createElement("p", {}, text)));
}
