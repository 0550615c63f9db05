"""Labels in map coordinates, and GeoJSON in pixel coordinates.

`layers` and `qupath` parse vector files, `class_attribute` selects the attribute that holds the class, and `polygons`
rasterizes the features onto the images. `label_rasters` aligns georeferenced mask images. Both get an image's
coordinates from `grids`. These modules import the libraries of the `geo` extra lazily; `georeferencing` needs none.

No file can make GDAL open a network connection:

- GeoJSON, whose coordinate system can be a link, is parsed as plain JSON and never passed to GDAL.
- Other vector files are passed as copies whose signature has been checked, and rasters with a fixed list of drivers.
  A VRT or a service description is therefore never opened, whatever its extension.
- Overviews and mask bands, which can be separate files of any format, are never requested.
- PROJ's download of transformation grids is switched off.
"""
