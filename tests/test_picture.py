"""What the pictures and the other formats show."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pydot
import pytest
from jax.sharding import PartitionSpec as P

import shardflow
from shardflow.render import markdown
from tests import transformer
from tests.programs import MESH, array, constrain

SVG = "{http://www.w3.org/2000/svg}"


def drawn(report, tmp_path):
    report.render(tmp_path / "picture.svg")
    return ElementTree.parse(tmp_path / "picture.svg").getroot()


def texts(svg):
    return [element.text for element in svg.iter(f"{SVG}text")]


def test_a_small_program_is_drawn_whole(tmp_path):
    report = shardflow.analyze(lambda x: jnp.exp(constrain(x, None, "data")) + constrain(x[0]), array((8, 16), "data"))
    shown = "\n".join(texts(drawn(report, tmp_path)))
    assert all(equation.primitive in shown for equation in report.equations)
    for label in ("f32[8,16] P('data', None)", "P('data', None) → P(None, 'data')", "all-to-all over data, 128 B"):
        assert label in shown

    report.render(tmp_path / "picture.PNG")
    report.render(tmp_path / "picture.dot")
    assert (tmp_path / "picture.PNG").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "picture.dot").read_text() == report.to_dot()
    assert pydot.graph_from_dot_data(report.to_dot())[0].get_edges()


def test_a_large_program_is_folded(tmp_path):
    fn, args = transformer.train_step(MESH, 6, embed=64, mlp=128, heads=4, vocab=96, length=16)
    report = shardflow.analyze(fn, *args)
    svg = drawn(report, tmp_path)
    assert len([group for group in svg.iter(f"{SVG}g") if group.get("class") == "node"]) <= 150
    shown = "\n".join(texts(svg))
    assert "Folded" in shown
    assert all(f"{each.kind} over {','.join(each.axes)}" in shown for each in report.collectives)


@pytest.mark.parametrize("name", ['<b>a"b&amp;', "x:y {z} [red] \\N größe |*_`"])
def test_the_users_text_stays_text(name, tmp_path):
    x = jax.ShapeDtypeStruct((8,), "float32")
    report = shardflow.analyze(lambda xs: xs[name].sum(), {name: x}, mesh={name: 4}, in_shardings=P(name))
    assert report.collectives[0].axes == (name,)
    assert f"all-reduce over {name}, 4 B" in texts(drawn(report, tmp_path))
    assert f"all-reduce  {name}" in str(report)

    markdown_it = pytest.importorskip("markdown_it")  # rich depends on it
    page = ElementTree.fromstring(f"<p>{markdown_it.MarkdownIt().enable('table').render(markdown.report(report))}</p>")
    assert name in [cell.text for cell in page.iter("td")]
