import base64
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import av
import datasets
import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image

from forktune.data import limits
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Stretch
from forktune.data.media import audio, decoding, locating, modalities
from forktune.data.media.audio import load_audio
from forktune.data.media.modalities import corrupt
from forktune.engine.config.schema import Corruption
from tests.support import clip, counted, picture, prepared, renderer_for, write_jsonl, write_text

PAIR = {"prompt": "What?", "chosen": "a", "rejected": "b"}


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (4, 2), 90), (90, 90, 90)),
        (Image.new("I;16", (4, 2), 90 * 256), (90, 90, 90)),
        (Image.new("RGB", (4, 2), (255, 0, 0)).convert("P"), (255, 0, 0)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), (255, 255, 255)),
    ],
)
def test_pictures_become_rgb_on_white(image, colour):
    image.save("a.png")
    assert decoding.load_image("a.png").getpixel((0, 0)) == colour


def test_a_rotated_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (40, 20)).save("a.jpg", exif=exif)
    assert decoding.load_image("a.jpg").size == (20, 40)


@pytest.mark.parametrize("ending", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (48_000, 2)])
def test_a_second_of_sound_is_16000_samples_at_its_own_pitch(ending, rate, channels):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(f"a.{ending}", np.tile(tone[:, None], channels), rate)
    samples = load_audio(f"a.{ending}", 16_000)
    assert samples.shape == (16_000,) and np.abs(np.fft.rfft(samples)).argmax() == 440


@pytest.mark.parametrize(("family", "column", "make"), [("llava", "image", picture), ("qwen2_audio", "audio", clip)])
def test_paths_bytes_data_urls_and_features_give_the_same_fork(tiny, family, column, make):
    renderer, path = renderer_for(tiny(family)), make(0)
    content = Path(path).read_bytes()
    values = [path, content, {"bytes": content, "path": None}, f"data:x;base64,{base64.b64encode(content).decode()}"]
    feature = datasets.Image() if column == "image" else datasets.Audio()
    table = datasets.Dataset.from_list([PAIR | {column: values[2]}]).cast_column(column, feature)
    rows = [*prepared(renderer, [PAIR | {column: value} for value in values]), *prepared(renderer, table)]
    assert len(rows) == 5 and len({renderer.forks(row)[0].digest for row in rows}) == 1


def test_clips_that_the_encoder_cannot_hear_whole_are_counted(tiny):
    clips = [clip(0, 2.5), clip(1, 0.01), clip(2, 0.04), clip(3)]
    report = prepared(renderer_for(tiny("qwen2_audio")), [PAIR | {"audio": path} for path in clips]).report
    assert report.skipped == {"a clip is longer than the encoder's window": 1, "a clip is too short to give a token": 1}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.png", "was not found in"),
        ("broken.png", "cannot be decoded"),
        ("https://example.invalid/a.png", "nothing is fetched"),
    ],
)
def test_unusable_media_stop_the_run_with_their_line(tiny, value, message):
    write_text("broken.png", "not an image")
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        prepared(renderer_for(tiny("llava")), write_jsonl("a.jsonl", [PAIR, PAIR | {"image": value}]))


def test_limits_on_pixels_and_seconds():
    Image.new("1", (9000, 9000)).save("a.png")
    with pytest.raises(BadRow, match=r"more than 80,000,000 pixels\. Set data\.max_pixels"):
        decoding.load_image("a.png")
    soundfile.write("a.wav", np.zeros(10 * limits.AUDIO_SECONDS + 1), 10)
    with pytest.raises(BadRow, match="longer than the limit"):
        load_audio("a.wav", 16_000)


def corrupted(kind, value, method, seed=0, crop_range=None, other=None):
    random, crop_range = np.random.default_rng(seed), crop_range or Corruption().crop_range
    return np.asarray(corrupt({kind: [value]}, {kind: method}, crop_range, random, {kind: [other]})[kind][0])


def test_a_crop_shows_up_to_a_fifth_of_the_picture_or_clip():
    ramp = np.stack([*np.mgrid[:200, :200], np.zeros((200, 200))], axis=-1).astype(np.uint8)
    for seed in range(20):
        crop = corrupted("image", Image.fromarray(ramp), "crop", seed)
        height, width = (int(np.ptp(crop[..., axis])) + 1 for axis in (0, 1))
        assert crop.shape == ramp.shape and 0.009 < height * width / 200**2 < 0.205 and 0.7 < width / height < 1.4
        assert 10 <= corrupted("audio", np.ones(1000), "crop", seed).sum() <= 200


def test_a_crop_keeps_to_its_range():
    kept = [corrupted("audio", np.ones(1000), "crop", seed, [0.5, 0.6]).sum() for seed in range(20)]
    assert 500 <= min(kept) < 520 and 580 < max(kept) <= 600


def test_another_rows_media_take_the_size_of_the_own():
    swapped = corrupted("image", Image.new("RGB", (3, 2)), "other", other=Image.new("RGB", (9, 9), "red"))
    assert swapped.tolist() == [[[255, 0, 0]] * 3] * 2
    assert corrupted("audio", np.ones(3), "other", other=np.array([4.0, 5])).tolist() == [4, 5, 0]
    assert corrupted("audio", np.ones(1), "other", other=np.array([4.0, 5])).tolist() == [4]


def test_blank_silence_and_noise():
    image, sound = Image.new("RGB", (30, 20), "red"), np.sin(np.arange(4000, dtype=np.float32))
    assert not corrupted("image", image, "blank").any() and not corrupted("audio", sound, "silence").any()
    assert corrupted("image", image, "noise")[..., 0].std() > 60
    noise = corrupted("audio", sound, "noise")
    assert noise.std() == pytest.approx(sound.std(), rel=0.1) and abs(np.corrcoef(noise, sound)[0, 1]) < 0.1


@pytest.mark.parametrize(
    "as_stored",
    [
        lambda wave: (wave * 2**15).astype(np.int16),
        lambda wave: (wave * 2**15).astype(np.int16).tolist(),  # as JSON and Arrow give it
        lambda wave: (wave * 2**31).astype(np.int32),
        lambda wave: (wave * 128 + 128).round().astype(np.uint8),
    ],
)
def test_integer_samples_are_scaled(tiny, as_stored):
    renderer, wave = renderer_for(tiny("qwen2_audio")), 0.5 * np.sin(np.arange(8000) / 10)
    (row,) = prepared(renderer, [PAIR | {"audio": {"array": as_stored(wave), "sampling_rate": 16_000}}])
    assert renderer.media_of(row)["audio"][0] == pytest.approx(wave, abs=0.005)


def test_samples_of_an_unknown_scale_are_refused(tiny):
    for samples in (np.full(8000, 9000.0), [10**6] * 8000):
        with pytest.raises(InputError, match="too large for their type"):
            prepared(renderer_for(tiny("qwen2_audio")), [PAIR | {"audio": {"array": samples, "sampling_rate": 8000}}])


@pytest.mark.parametrize("ending", ["wav", "flac", "mp3", "ogg"])
def test_a_clip_decoded_in_blocks_equals_one_decoded_whole(monkeypatch, ending):
    monkeypatch.setattr(audio, "_BLOCK_SAMPLES", 22_050)
    soundfile.write(f"a.{ending}", 0.4 * np.sin(np.arange(44_100)[:, None] / [7, 30]), 22_050)
    with soundfile.SoundFile(f"a.{ending}") as file:
        whole = file.read(dtype="float32").mean(axis=1)
    assert np.array_equal(load_audio(f"a.{ending}", 16_000), soxr.resample(whole, 22_050, 16_000))


def test_a_long_stereo_clip_is_never_held_at_its_own_rate(monkeypatch):
    monkeypatch.setattr(audio, "_BLOCK_SAMPLES", 2**14)
    soundfile.write("a.wav", np.zeros((480_000, 2)), 48_000)
    tracemalloc.start()
    samples = load_audio("a.wav", 16_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(samples) == 160_000 and peak < 3 * samples.nbytes  # the stereo samples would take 6 times


def test_a_clip_longer_than_the_window_is_skipped_undecoded():
    soundfile.write("a.wav", np.zeros(96_000), 48_000)
    assert len(modalities.decode({"audio": ["a.wav"]}, 16_000, max_audio_samples=32_000)["audio"][0]) == 32_000
    with patch.object(soundfile.SoundFile, "read") as read, pytest.raises(SkipRow) as skip:
        modalities.decode({"audio": ["a.wav"]}, 16_000, max_audio_samples=24_000)
    assert not read.called and skip.value.reason == "a clip is longer than the encoder's window"
    assert str(skip.value) == "the clip lasts 2.0 s, and the encoder hears 1.5 s"


@pytest.mark.parametrize("size", [(1, 1), (40, 24)])
def test_bare_base64_is_read(tiny, size):
    renderer, path = renderer_for(tiny("llava")), picture(0, size)
    text = base64.b64encode(Path(path).read_bytes()).decode()
    (row,) = prepared(renderer, [PAIR | {"image": text}])
    assert np.array_equal(renderer.media_of(row)["image"][0], Image.open(path))


def chirp(seconds, rate=48_000):
    time = np.arange(seconds * rate) / rate
    return (0.5 * np.sin(2 * np.pi * (60 + 5 * time) * time)).astype(np.float32)


def write_with_ffmpeg(name, codec, samples, rate=48_000):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([1.5 * samples, 0.5 * samples]), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.aac", "aac"), ("a.mp3", None), ("a.flac", None)]
)
def test_a_phones_recording_decodes_and_a_stretch_is_that_part_of_it(name, codec):
    samples = chirp(6)
    write_with_ffmpeg(name, codec, samples) if codec else soundfile.write(name, samples, 48_000)
    whole = load_audio(name, 16_000)
    delay = 1024 if name == "a.aac" else 0  # a bare stream cannot say where its encoder's run-up ends
    expected = soxr.resample(np.pad(samples, (delay, 0)), 48_000, 16_000)
    assert 0 <= len(whole) - len(expected) < 400
    assert np.abs(whole[: len(expected)] - expected).mean() < 0.02

    file = locating.from_logs(name, "audio")
    for offset, duration in ((0.25, 1), (3.5, 2), (4, None)):
        stretch = load_audio(file._replace(stretch=Stretch(offset, duration)), 16_000)
        part = whole[int(16_000 * offset) : duration and int(16_000 * (offset + duration))]
        assert abs(len(stretch) - len(part)) <= (0 if duration else 16)
        assert np.abs(stretch[:15_000] - part[:15_000]).mean() < 0.15  # WebM keeps times to a millisecond
    for stretch in (Stretch(7, None), Stretch(5, 2), Stretch(0, 3000)):
        with pytest.raises(BadRow, match=r"ends before the row's offset|no sound at its offset"):
            load_audio(file._replace(stretch=stretch), 16_000)
    with pytest.raises(SkipRow, match=r"the clip lasts 6\.0 s"):
        load_audio(file, 16_000, max_audio_samples=32_000)
    if name in ("a.m4a", "a.webm"):
        Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
        with pytest.raises(BadRow, match=r"cut short|cannot be decoded"):
            load_audio(name, 16_000)


def test_a_manifests_stretches_are_rows_of_their_own_and_only_they_are_read(tiny, monkeypatch):
    soundfile.write("talk.wav", samples := chirp(40, 16_000), 16_000, subtype="FLOAT")
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 5)
    rows = [
        {"prompt": "?", "completion": "a", "audio_filepath": "talk.wav", "offset": at, "duration": 1} for at in (0, 30)
    ]
    renderer = renderer_for(tiny("qwen2_audio"))
    found = prepared(renderer, write_jsonl("manifest.jsonl", rows), "completion")
    assert len(set(found.index["prompt_hash"])) == 2
    with counted(soundfile.SoundFile, "read") as reads:
        assert np.array_equal(renderer.media_of(found[1])["audio"][0], samples[480_000:496_000])
    assert sum(call.args[1] for call in reads.call_args_list) <= 1.5 * 16_000

    (pair,) = prepared(renderer, [rows[1] | {"rejected_audios": [clip(0, 40)]}], takes_media_pairs=True)
    assert len(renderer.media_of(pair, corruptions=True)["audio"][0]) == 16_000

    (logged,) = found[1].description()["audios"]
    assert logged.endswith("talk.wav#t=30,31")
    assert locating.from_logs(logged, "audio") == found[1].example.media["audio"][0]
    for wrong in ({"offset": -1}, {"offset": "soon"}, {"duration": 0}, {"end": 4}):
        with pytest.raises(InputError, match=r'"offset" (must be|goes with)'):
            prepared(renderer, [rows[0] | wrong], "completion")


def test_a_heic_photo_is_upright():
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("a.heic", exif=exif.tobytes())
    assert np.abs(np.asarray(decoding.load_image("a.heic")) - np.rot90(pixels, -1).astype(int)).mean() < 3
    Image.open(picture(0, (128, 128))).save("b.heic")
    Path("b.heic").write_bytes(Path("b.heic").read_bytes()[:-5000])
    with pytest.raises(BadRow, match="cannot be decoded"):
        decoding.load_image("b.heic")
