// Conversion of label maps to drawable overlays: class colors, class boundaries and the uncertainty heatmap.

/** @import { ClassInfo, LabelMap } from "./api.js" */

/**
 * @typedef {object} LabelOverlay
 * @property {OffscreenCanvas} fill Each pixel in the color of its class. Ignored pixels are transparent.
 * @property {Path2D | null} boundaries In the pixel coordinates of `fill`. Null if too complex to draw quickly.
 */

const MAX_BOUNDARY_CELLS = 120_000;

// RGBA stops from near black through violet and orange to pale yellow.
// Lightness increases monotonically, so the heatmap is readable without color vision.
export const HEATMAP_STOPS = [
  [8, 8, 24, 170],
  [110, 30, 130, 200],
  [235, 100, 50, 230],
  [255, 245, 170, 255],
];
/** The uncertainty, from 0 to 255, at which the heatmap reaches its last stop. */
const HEATMAP_SATURATION = 150;
const HEATMAP_LOOKUP_TABLE = Uint32Array.from({ length: 256 }, (_, uncertainty) => computeHeatmapColor(uncertainty));

/** Return the class id that marks a pixel of `labelMap` as unlabeled: 255 or 65535. */
export function getIgnoreIndex(labelMap) {
  return 256 ** labelMap.bytesPerPixel - 1;
}

/**
 * Color a label map by class, and trace its boundaries.
 * @param {LabelMap} labelMap
 * @param {ClassInfo[]} classes
 * @returns {LabelOverlay}
 */
export function createLabelOverlay(labelMap, classes) {
  const ignoreIndex = getIgnoreIndex(labelMap);
  const lookupTable = new Uint32Array(ignoreIndex + 1);
  for (const [classId, { color }] of classes.slice(0, ignoreIndex).entries()) {
    lookupTable[classId] = parseHexColor(color);
  }
  return {
    fill: applyLookupTable(labelMap.classIds, labelMap.width, labelMap.height, lookupTable),
    boundaries: traceBoundaries(labelMap),
  };
}

/**
 * Color a prediction's uncertainty.
 * @param {LabelMap} prediction
 * @returns {OffscreenCanvas | null} Null if the prediction has no uncertainty map.
 */
export function createUncertaintyHeatmap({ uncertainty, width, height }) {
  if (!uncertainty) return null;
  return applyLookupTable(uncertainty, width, height, HEATMAP_LOOKUP_TABLE);
}

/**
 * Compute the fraction of the pixels that each class covers.
 * @param {LabelMap} labelMap
 * @returns {Float64Array} Indexed by class id.
 */
export function computeAreaFractions(labelMap) {
  const { classIds } = labelMap;
  const pixelCounts = new Float64Array(getIgnoreIndex(labelMap) + 1);
  for (let i = 0; i < classIds.length; i++) pixelCounts[classIds[i]]++;
  return pixelCounts.map((pixelCount) => pixelCount / classIds.length);
}

/** Pack four channels, each from 0 to 255, into one little-endian ImageData pixel. */
function packRgba(red, green, blue, alpha) {
  return (alpha << 24) | (blue << 16) | (green << 8) | red;
}

/** Convert "#rrggbb" to an opaque packed pixel. */
function parseHexColor(color) {
  const [red, green, blue] = [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16));
  return packRgba(red, green, blue, 255);
}

/** Interpolate linearly between the heatmap's stops, for an uncertainty from 0 to 255. Returns a packed pixel. */
function computeHeatmapColor(uncertainty) {
  // The cap is just below 1, so that there is always a next stop.
  const position = Math.min(uncertainty / HEATMAP_SATURATION, 0.999) * (HEATMAP_STOPS.length - 1);
  const [lowerStop, upperStop] = HEATMAP_STOPS.slice(Math.floor(position));
  const weight = position % 1;
  const [red, green, blue, alpha] = lowerStop.map((value, channel) => value + (upperStop[channel] - value) * weight);
  return packRgba(red, green, blue, alpha);
}

/** Map row-major `values` through a table of packed pixels, and return the result as a canvas. */
function applyLookupTable(values, width, height, lookupTable) {
  const imageData = new ImageData(width, height);
  const pixels = new Uint32Array(imageData.data.buffer);
  for (let i = 0; i < pixels.length; i++) pixels[i] = lookupTable[values[i]];
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return canvas;
}

/**
 * Trace the boundaries between classes by marching squares.
 * @param {LabelMap} labelMap
 * @returns {Path2D | null} Null if more than MAX_BOUNDARY_CELLS cells of 2×2 pixels contain a boundary.
 */
function traceBoundaries({ classIds, width, height }) {
  const path = new Path2D();
  let boundaryCellCount = 0;
  for (let y = 1; y < height; y++) {
    for (let x = 1; x < width; x++) {
      const index = y * width + x;
      const topLeft = classIds[index - width - 1];
      const topRight = classIds[index - width];
      const bottomLeft = classIds[index - 1];
      const bottomRight = classIds[index];
      if (topLeft === topRight && topRight === bottomLeft && bottomLeft === bottomRight) continue;
      boundaryCellCount++;
      if (boundaryCellCount > MAX_BOUNDARY_CELLS) return null;

      const crossings = [];
      if (topLeft !== topRight) crossings.push([x, y - 0.5]);
      if (bottomLeft !== bottomRight) crossings.push([x, y + 0.5]);
      if (topLeft !== bottomLeft) crossings.push([x - 0.5, y]);
      if (topRight !== bottomRight) crossings.push([x + 0.5, y]);
      if (crossings.length === 2) {
        addSegment(path, crossings[0], crossings[1]);
      } else {
        // Three or four boundaries meet at the center of the cell.
        for (const crossing of crossings) addSegment(path, crossing, [x, y]);
      }
    }
  }
  return path;
}

function addSegment(path, start, end) {
  path.moveTo(...start);
  path.lineTo(...end);
}
