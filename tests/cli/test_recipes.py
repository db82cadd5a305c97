from dataclasses import replace

import pytest
import torch

import widegauss as wg
from widegauss.cli.recipes import built_in_recipes, read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network, training_options
from widegauss.data.readers.sources import Data

GOOD = 'prior_bits = 3\n[model]\nwidth = 8\n[fit]\nobjective = "lambda"\nrisk = "surrogate"\n'


@pytest.mark.parametrize("name", sorted(built_in_recipes().keys() - {"table"}))
def test_built_in_recipes_build_and_pay_for_their_prior(name):
    recipe, side = read_recipe(name), 8 if name == "digits" else 28
    x = torch.randint(256, (3, side, side), dtype=torch.uint8)
    net = recipe_network(recipe, Data((x, torch.zeros(3).long()), None))
    assert net.sample(x).shape == (3, 2 if "binary" in name else 10)
    assert net.provenance.prior_choices == recipe.prior_choices >= 256
    assert recipe.learned_prior is None or "tight" not in name


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_pass_the_checks_that_they_skip(name, tmp_path):
    recipe = read_recipe(name)
    (tmp_path / f"{name}.toml").write_text(recipe.text + "\n")
    checked = replace(read_recipe(tmp_path / f"{name}.toml"), text=recipe.text, features=None)
    assert checked == replace(recipe, features=None)


def test_one_epoch_of_the_papers_network_on_mnist(mnist_folder):
    recipe = read_recipe("binary-mnist")
    data = recipe_data(recipe, mnist_folder)
    net = recipe_network(recipe, data)
    wg.fit(net, *data.train, **{**recipe.fit, "epochs": 1}, progress=False)
    cert = wg.certify(net, *data.train, passes=4)
    assert cert.examples == 60_000 and wg.evaluate(net, *data.test, passes=1) < cert.bound < 0.3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "r.toml").write_text(GOOD, encoding, newline=newline)
    recipe = read_recipe(tmp_path / "r.toml")
    assert (recipe.prior_choices, recipe.fit["risk"], recipe.text) == (8, "surrogate", GOOD)


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "r.toml").write_text(GOOD, "utf-16")
    with pytest.raises(ValueError, match="not TOML in UTF-8"):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("width", "widht", "no key model.widht. Did you mean 'width'"),
        ("[fit]", "[fitt]", "Did you mean 'fit'"),
        ("lambda", "lamda", "Did you mean 'lambda'"),
        ("= 8", '= "8"', "model.width is '8', but must be a whole number"),
        ("prior_bits = 3", "", "prior_bits is missing"),
        ("width = 8", "", "either a width or layers"),
        ("= 8", "= 8\nslope = 0.1", "leaky_relu"),
        ("[fit]", "[certify]\ndelta = 2\n[fit]", "certify.delta is 2"),
        ("[fit]", '[[features]]\nkind = "deskw"\n[fit]', "deskew"),
        ("[fit]", "[fit", "not TOML"),
        ("[fit]", "[fitt]", "there is no key fitt"),
        ("= 8", "= [8, 0]", r"model.width\[1\] is 0, but must be at least 1"),
        ("= 8", "= 8\nbias = 1", "model.bias is 1, but must be true or false"),
        ("= 8", "= 8\nclasses = 10_000_000", "model.classes is 10000000, but the limit is"),
        ("[fit]", "[fit]\nepochs = 1e12", "fit.epochs is 1000000000000.0, but the limit is"),
        ("[fit]", "[certify]\npasses = 1e15\n[fit]", "certify.passes .* the limit is"),
        ("[fit]", '[fit]\nclass_weight = "balance"', "Did you mean 'balanced'"),
        ("[fit]", "[data]\npositive = []\n[fit]", "data.positive is .., but must be a list"),
        ("[fit]", "[data]\npositive = [-1]\n[fit]", r"data.positive\[0\] is -1"),
        ("[fit]", '[data]\ntarget = "y"\n[fit]', 'data.target needs data.name = "table"'),
        ("prior_bits", "data = 3\nprior_bits", "data is 3, but must be a table"),
        ("prior_bits", "format_version = 2\nprior_bits", "format version 2"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, cause):
    (tmp_path / "r.toml").write_text(GOOD.replace(old, new))
    with pytest.raises(ValueError, match=cause):
        read_recipe(tmp_path / "r.toml")


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(FileNotFoundError, match="Did you mean 'digits'"):
        read_recipe("digit")


def test_class_weights_go_by_name():
    options = training_options({"class_weight": {"spam": 5.0}}, ["ham", "spam"])
    assert options == {"class_weight": {1: 5.0}}
    with pytest.raises(ValueError, match="Did you mean 'spam'"):
        training_options({"class_weight": {"span": 5.0}}, ["ham", "spam"])
