"""The registry, recipes, and what a subclass inherits."""

import pytest

from attention import Attention, ConfigError, LayerSpec, Recipe, available, register, resolve
from attention.variants.eg_mla import EmbeddingGatedAttention
from attention.variants.gqa import GroupedQueryAttention
from attention.variants.mla import MultiHeadLatentAttention
from tests.models import every_variant, registered


def test_the_six_attentions_are_built_in():
    assert {"mha", "gqa", "mqa", "mla", "eg_mla", "lrkv"} <= set(available())


@pytest.mark.parametrize("spelling", ["eg_mla", "EG-MLA", "egmla"])
def test_names_ignore_case_and_separators(spelling):
    assert resolve(spelling) == ("eg_mla", EmbeddingGatedAttention)


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ConfigError, match="'EG-mla' is taken"):
        register("EG-mla")(GroupedQueryAttention)


def test_a_recipe_holds_the_registered_name_and_every_default():
    recipe = Recipe.parse({"name": "LRKV", "rank": 2})
    assert recipe.to_dict() == {
        "name": "lrkv",
        "rank": 2,
        "rope": "full",
        "qk_norm": False,
        "rope_fraction": 1,
    }


@every_variant
def test_a_recipe_survives_plain_data(variant):
    recipe = Recipe.parse(variant)
    assert Recipe.parse(recipe.to_dict()) == Recipe.parse(recipe) == recipe


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("mah", "Unknown attention 'mah'. Choose from: .*lrkv, mamba2, mesanet, mha"),
        ({"rank": 2}, "needs a name"),
        ({"name": "mha", "kv_heads": 2}, "no argument 'kv_heads'. It takes: qk_norm, qkv_bias"),
    ],
)
def test_a_wrong_recipe_is_refused(value, message):
    with pytest.raises(ConfigError, match=message):
        Recipe.parse(value)


def test_a_plugin_takes_its_parents_arguments_through_kwargs():
    class Scaled(GroupedQueryAttention):
        def __init__(self, spec, scale: float, **kwargs):
            super().__init__(spec, **kwargs)
            self.scale = scale

    with registered("scaled", Scaled):
        layer = Recipe.parse({"name": "scaled", "scale": 0.5, "kv_heads": 1}).build(LayerSpec(32, 4, 8))
        with pytest.raises(ConfigError, match=r"needs `model\.attention\.scale"):
            Recipe.parse("scaled")
    assert (layer.scale, layer.to_key.out_features) == (0.5, 8)


def test_overriding_expand_drops_the_parents_decode():
    class Doubling:
        def expand(self, memory, tokens):
            keys, values = super().expand(memory, tokens)
            return keys, 2 * values

    class Mixed(Doubling, MultiHeadLatentAttention): ...

    class Gated(Doubling, EmbeddingGatedAttention): ...

    class Grandchild(Mixed): ...

    for variant in (Mixed, Gated, Grandchild):
        assert variant.decode is Attention.decode
        assert variant.bilinear_forms is Attention.bilinear_forms
    assert EmbeddingGatedAttention.decode is not MultiHeadLatentAttention.decode
    assert EmbeddingGatedAttention.bilinear_forms is Attention.bilinear_forms


def test_overriding_query_keeps_decode_and_drops_the_bilinear_forms():
    class Doubled(MultiHeadLatentAttention):
        def query(self, x, tokens):
            return 2 * super().query(x, tokens)

    assert Doubled.decode is MultiHeadLatentAttention.decode
    assert Doubled.bilinear_forms is Attention.bilinear_forms
