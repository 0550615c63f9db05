"""A user's file cannot make GDAL open a connection. The files refer to a socket that the test listens on."""

import os
import select
import socket

import numpy as np
import pytest
import shapely
from geodata import convert_to_map, make_transform, write_raster
from labelled import CLASS_IDS, DatasetBuilder

from segsprout import SegsproutError


def test_remote_references_in_files_are_not_followed(tmp_path, monkeypatch):
    scene = DatasetBuilder(tmp_path)
    write_raster(scene / "images/scene.tif")
    monkeypatch.setenv("PROJ_NETWORK", "ON")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        feature = {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(convert_to_map([shapely.box(2, 2, 9, 9)])[0]),
        }
        vector_vrt = (
            f"<OGRVRTDataSource><OGRVRTLayer name='a'><SrcDataSource>{url}</SrcDataSource></OGRVRTLayer>"
            "</OGRVRTDataSource>"
        )
        raster_vrt = (
            f"<VRTDataset rasterXSize='9' rasterYSize='9'><GeoTransform>{str(make_transform().to_gdal())[1:-1]}"
            f"</GeoTransform><VRTRasterBand dataType='Byte' band='1'><SimpleSource><SourceFilename>/vsicurl/{url}"
            "</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
        )
        contents = {
            "link.geojson": {**feature, "crs": {"type": "link", "properties": {"href": url, "type": "proj4"}}},
            "name.geojson": {**feature, "crs": {"type": "name", "properties": {"name": url}}},
            "vrt.gpkg": vector_vrt,
            "vrt.shp": vector_vrt,
            "vrt.geojson": vector_vrt,
            "vrt.jp2": raster_vrt,
        }
        for file_name, content in contents.items():
            scene.write_file(file_name, content)
            with pytest.raises(SegsproutError, match=file_name):
                scene.load_annotations(scribbles=file_name)
        write_raster(scene / "labels.tif", CLASS_IDS, left=1)
        for sidecar in ("labels.tif.ovr", "labels.tif.msk", "images/scene.tif.ovr"):
            scene.write_file(sidecar, raster_vrt)
        scene.write_file("images/scene.tif.aux.xml", f"<PAMDataset><SRS>{url}</SRS></PAMDataset>")
        assert np.array_equal(scene.load_annotations("labels.tif").load_mask("scene.tif")[:, 1:], CLASS_IDS[:, :-1])
        assert select.select([server], [], [], 0)[0] == []
    assert os.environ["PROJ_NETWORK"] == "OFF"
