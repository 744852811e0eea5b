"""NRP and DiffPure: what they compute, and which files they load."""

import json
import shutil
import sys

import pytest
import torch
from torch.nn import functional as F
from toys import SHAPE, Likeness, Whole, pictures

import feint
from feint.core.draws import Draws
from feint.core.threat import Threat
from feint.defences.registry import parse
from feint.networks.purifier import Architecture, Purifier
from feint.training.nrp import distorted


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def published(network, blocks):
    """The (outputs, inputs) of each convolution in the authors' files."""
    if network == "small":
        trunk = {f"recon_trunk.{b}.conv{k}": (64, 64) for b in range(blocks) for k in (1, 2)}
        return {"conv_first": (64, 3), **trunk, "conv_last": (3, 64)}
    sizes = [(32, 64), (32, 96), (32, 128), (32, 160), (64, 192)]
    trunk = {
        f"RRDB_trunk.{b}.RDB{r}.conv{k}": size
        for b in range(blocks)
        for r in (1, 2, 3)
        for k, size in enumerate(sizes, 1)
    }
    return {"conv_first": (64, 3), **trunk, "trunk_conv": (3, 64)}


@pytest.mark.parametrize(
    ("network", "tensors", "size"), [("small", 96, 1_702_211), ("large", 694, 16_550_275)]
)
def test_nrp_has_the_published_layout(network, tensors, size):
    with torch.device("meta"):
        state = Purifier(Architecture(network=network)).state_dict()
    assert (len(state), sum(value.numel() for value in state.values())) == (tensors, size)
    found = {k.removesuffix(".weight"): v.shape[:2] for k, v in state.items() if v.dim() == 4}
    assert found == published(network, 23)


@pytest.mark.parametrize("network", ["small", "large"])
def test_nrp_computes_the_published_network(network, tmp_path):
    state, generator = {}, seeded()
    for name, size in published(network, 2).items():
        state[f"{name}.weight"] = torch.randn(*size, 3, 3, generator=generator) / 40
        state[f"{name}.bias"] = torch.rand(size[0], generator=generator) / 4
    torch.save(state, tmp_path / "NRP.pth", _use_new_zipfile_serialization=False)

    def conv(name, h):
        return F.conv2d(h, state[f"{name}.weight"], state[f"{name}.bias"], padding=1)

    def dense(name, h):
        seen = [h]
        for k in (1, 2, 3, 4):
            seen.append(F.leaky_relu(conv(f"{name}.conv{k}", torch.cat(seen, 1)), 0.2))
        return h + 0.2 * conv(f"{name}.conv5", torch.cat(seen, 1))

    x = pictures(2, (3, 7, 9))
    h = conv("conv_first", x) if network == "large" else F.leaky_relu(conv("conv_first", x), 0.1)
    for b in (0, 1):
        if network == "small":
            h = h + conv(f"recon_trunk.{b}.conv2", conv(f"recon_trunk.{b}.conv1", h).relu())
        else:
            name = f"RRDB_trunk.{b}.RDB"
            h = h + 0.2 * dense(f"{name}3", dense(f"{name}2", dense(f"{name}1", h)))
    expected = conv("conv_last" if network == "small" else "trunk_conv", h).clamp(0, 1)
    found = parse(f"nrp:weights={tmp_path / 'NRP.pth'}").pixels(x, seeded())
    assert ((expected > 0) & (expected < 1)).float().mean() > 0.3
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("network", ["small", "large"])
def test_an_untrained_purifier_is_the_identity(network):
    purifier, x = Purifier(Architecture(network=network, width=8, blocks=3)), pictures()
    torch.testing.assert_close(purifier(x), x)


def test_training_teaches_nrp_to_undo_a_distortion(fresh):
    def smooth(seed):
        return F.interpolate(pictures(32, (3, 2, 2), seed), SHAPE[1:], mode="bilinear")

    out, surrogate = fresh(), Likeness()
    recipe = "nrp:width=8,blocks=1,attack_steps=2,learning_rate=0.005"
    record = feint.train(recipe, smooth(1), surrogate=surrogate, eps="32/255", epochs=25, out=out)
    x, draws = smooth(2), Draws.of(0, range(32), torch.device("cpu"))
    attacked = distorted(x, surrogate.inner, Threat(32 / 255), 3, draws)
    assert (attacked - x).abs().max() <= 32.001 / 255
    assert (attacked - x).abs().mean() > 28 / 255
    purified = parse(f"nrp:weights={out}").pixels(attacked, seeded())
    assert (purified - x).norm() < 0.6 * (attacked - x).norm()
    assert record["distortion_left"] < 0.6


def test_nrp_is_random_only_when_dynamic(weights):
    for dynamic in (False, True):
        defence = parse(f"nrp:weights={weights(3, 'nrp')},dynamic={dynamic}")
        first, second = (defence.pixels(pictures(), seeded(seed)) for seed in (0, 1))
        assert defence.random == dynamic != torch.equal(first, second)


def test_nrp_is_known_by_its_weights_and_not_their_place(weights, fresh):
    paths = weights(3, "nrp"), shutil.copy(weights(3, "nrp"), fresh()), weights(1, "nrp")
    original, moved, other = (parse(f"nrp:weights={path}").fingerprint() for path in paths)
    assert original == moved != other


class Trap:
    """Makes a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nrp_refuses_other_files(weights, fresh):
    trap, sprung, classifier = fresh(), fresh(), fresh()
    torch.save({"conv_first.weight": Trap(sprung)}, trap)
    torch.save(Likeness().state_dict(), classifier)
    for text, cause in (
        ("nrp", "feint train nrp"),
        (f"nrp:weights={trap}", "tensors only"),
        (f"nrp:weights={classifier}", "laid out as NRP.pth"),
        (f"nrp:weights={fresh()}", "No such file"),
        (f"nrp:weights={weights()}", "holds weights for difattack"),
        (f"nrp:weights={weights(1, 'nrp')}", "these have 3"),
    ):
        with pytest.raises(feint.Refusal, match=cause):
            parse(text).check(torch.Size(SHAPE))
    assert not sprung.exists()


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    """A tiny random U-Net, and the folder of its pipeline."""
    diffusers = pytest.importorskip("diffusers")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(4,),
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            layers_per_block=1,
            norm_num_groups=2,
            add_attention=False,
        )
    folder = tmp_path_factory.mktemp("diffusion")
    unet.save_pretrained(folder / "unet")
    diffusers.DDPMScheduler().save_pretrained(folder / "scheduler")
    return unet.eval(), folder


@pytest.mark.parametrize(
    ("settings", "times"), [("t=0.004", [3, 2, 1, 0]), ("steps=4", [99, 74, 49, 24])]
)
def test_diffpure_samples_as_ddpm_does(diffusion, settings, times):
    (unet, folder), x, generator = diffusion, pictures(2, (3, 8, 8)), seeded()
    kept = [*(1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[times].tolist(), 1]
    noise = torch.randn(x.shape, generator=generator)
    u = kept[0] ** 0.5 * (2 * x - 1) + (1 - kept[0]) ** 0.5 * noise
    for t, now, then in zip(times, kept, kept[1:], strict=False):
        clean = ((u - (1 - now) ** 0.5 * unet(u, t).sample) / now**0.5).clamp(-1, 1)
        beta = 1 - now / then
        u = (then**0.5 * beta * clean + (1 - beta) ** 0.5 * (1 - then) * u) / (1 - now)
        u += (beta * (1 - then) / (1 - now)) ** 0.5 * torch.randn(x.shape, generator=generator)
    defence, state = parse(f"diffpure:model={folder},{settings}"), torch.get_rng_state()
    torch.testing.assert_close(defence.pixels(x, seeded()), (u + 1) / 2, atol=1e-3, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_diffpure_reads_both_layouts_and_resizes(diffusion, fresh):
    flat, x = fresh(), pictures(2, (3, 12, 5))
    for part in ("unet", "scheduler"):
        shutil.copytree(diffusion[1] / part, flat, dirs_exist_ok=True)
    first, second = (parse(f"diffpure:model={folder},steps=2") for folder in (diffusion[1], flat))
    assert first.fingerprint() == second.fingerprint()
    assert first.pixels(x, seeded()).shape == x.shape
    assert torch.equal(first.pixels(x, seeded()), second.pixels(x, seeded()))
    assert not torch.equal(first.pixels(x, seeded()), first.pixels(x, seeded(1)))


def test_diffpure_refuses_what_does_not_fit(diffusion, fresh):
    unet, folder = diffusion
    pickled, latent = (shutil.copytree(folder, fresh()) for _ in range(2))
    shutil.rmtree(pickled / "unet")
    unet.save_pretrained(pickled / "unet", safe_serialization=False)
    (latent / "model_index.json").write_text(json.dumps({"vqvae": ["diffusers", "VQModel"]}))
    for model, shape, cause in (
        (folder, (1, 8, 8), "these have 1"),
        (folder, (3, 224, 224), "shrink 224×224"),
        (pickled, (3, 8, 8), "in safetensors"),
        (latent, (3, 8, 8), "latent space"),
        (fresh(), (3, 8, 8), "hub name or a folder"),
    ):
        with pytest.raises(feint.Refusal, match=cause):
            parse(f"diffpure:model={model}").check(torch.Size(shape))


def test_diffpure_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(feint.Refusal, match=r"feint\[diffpure\]"):
        parse("diffpure").check(torch.Size(SHAPE))


@pytest.mark.parametrize("mode", ["through", "afterwards"])
def test_a_run_takes_both_purifiers(weights, diffusion, fresh, mode):
    chain = [f"nrp:weights={weights(3, 'nrp')}", f"diffpure:model={diffusion[1]},t=0.001"]
    images, model = F.interpolate(pictures(4, (3, 2, 2)), 8), Whole((3, 8, 8))
    options = {"surrogate": Likeness((3, 8, 8)), "eps": "96/255", "queries": 10, "effort": 0.3}
    run = feint.attack(model, images, defence=chain, defence_mode=mode, out=fresh(), **options)
    assert (run.summary[0].error, run.summary[0].fooled > 0) == (0, True)
    assert [defence["name"] for defence in run.manifest["settings"]["defences"]] == chain
