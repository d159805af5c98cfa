"""Sampled frames against a decoding of the whole file. Each frame here spells its own number."""

import socket
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from forktune.data import limits
from forktune.data.errors import BadRow, InputError
from forktune.data.example import FrameSampling, Stretch
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.reader import Reader
from forktune.data.formats.writing import as_row
from forktune.data.media import locating, modalities
from forktune.data.media.audio import load_audio
from forktune.data.media.video import as_webm, load_video
from forktune.data.sources import opening
from tests.support import all_frames, bot, clip, picture, user, video, write_text, write_video

BITS = 10


def numbered(count):
    for number in range(count):
        bits = 255 * np.array([number >> bit & 1 for bit in range(BITS)], np.uint8)
        yield np.broadcast_to(bits.repeat(16)[None, :, None], (32, 16 * BITS, 3)).copy()


def numbers_in(frames):
    return [sum(int(frame[16, 16 * bit + 8, 0] > 127) << bit for bit in range(BITS)) for frame in frames]


def load(value, **settings):
    return load_video(locating.from_logs(value, "video")._replace(**settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {"options": {"g": "25"}}),
        ("one-key-frame.mov", {"options": {"g": "1000", "sc_threshold": "0"}}),
        ("a.mkv", {}),
        ("a.ts", {"options": {"g": "25"}}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.gif", {"codec": "gif"}),
        ("a.webm", {"codec": "libvpx", "options": {"deadline": "realtime"}}),
        ("browser.webm", {"codec": "libvpx", "options": {"deadline": "realtime"}, "container_options": {"live": "1"}}),
    ],
)
def test_frames_are_spread_evenly_over_a_video_and_have_their_own_times(name, settings):
    path = write_video(name, numbered(600), **settings)
    for max_frames, expected in ((4, [0, 200, 399, 599]), (200, np.linspace(0, 599, 120).round().tolist())):
        found = load(path, sampling=FrameSampling(2, max_frames))
        assert numbers_in(found.frames) == found.indices == expected
        assert (found.fps, found.seconds) == (10, 60)
    stretch = load(path, stretch=Stretch(31.5, 1.0))
    assert (numbers_in(stretch.frames), stretch.indices) == ([315, 318, 321, 324], [0, 3, 6, 9])


def test_the_pixels_are_those_of_a_plain_decoding_and_are_scaled_to_max_pixels():
    path = video(0)
    assert np.array_equal(load(path).frames, all_frames(path)[[0, 6, 13, 19]])
    assert load(path, max_pixels=192).frames.shape == (4, 12, 16, 3)
    assert len(load(video(1, seconds=0.1)).frames) == 2


def test_a_frame_of_a_screens_recording_stays_until_the_next():
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"bf": "0"})
        stream.height, stream.width = 32, 16 * BITS
        for time, pixels in zip([0, 1, 2, 3, 150, 151, 299], numbered(7), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    found = load("a.mp4", sampling=FrameSampling(2, 4))
    assert numbers_in(found.frames) == [0, 3, 5, 6]
    assert np.array(found.indices) / found.fps == pytest.approx([0, 10, 19.9, 29.9])


@pytest.mark.parametrize(("turns", "is_mirrored"), [(-1, False), (1, False), (2, False), (0, True), (1, True)])
def test_a_phones_upright_video_is_turned(turns, is_mirrored):
    path = write_video("a.mov", all_frames(video(0, 0.4)), display=(90 * turns, is_mirrored))
    turned = np.rot90(all_frames(path), turns, axes=(1, 2))
    assert np.array_equal(load(path).frames, turned[:, :, ::-1] if is_mirrored else turned)


def test_memory_does_not_grow_with_the_length():
    peaks = []
    for count in (60, 600):
        path = write_video(f"{count}.mp4", numbered(count))
        tracemalloc.start()
        load(path, sampling=FrameSampling(2, 8))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] + Path(path).stat().st_size


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_file_that_was_cut_short_is_a_malformed_row(name, options):
    frames = np.random.default_rng(0).integers(0, 256, (100, 24, 32, 3), dtype=np.uint8)
    content = Path(write_video(name, frames, container_options=options)).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    with pytest.raises(BadRow, match=rf'{name}" (cannot be decoded|is cut short|is damaged)'):
        load(name)


def test_what_is_no_video_or_is_too_large_is_refused(monkeypatch):
    with pytest.raises(BadRow, match="has no video track"):
        load(clip(0))
    with pytest.raises(BadRow, match="cannot be decoded"):
        load(write_text("empty.mp4", ""))
    with pytest.raises(BadRow, match="ends before the row's offset"):
        load(video(0), stretch=Stretch(1000, 2))
    monkeypatch.setattr(limits, "VIDEO_PIXELS", 4 * 24 * 32 - 1)
    with pytest.raises(BadRow, match=r"Lower data\.max_pixels"):
        load(video(0))


def test_a_playlist_has_nothing_fetched_or_opened():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        remote = write_text("a.m3u8", f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{address}\n#EXT-X-ENDLIST\n")
        local = write_text("b.mp4", f"ffconcat version 1.0\nfile {Path(video(0)).name}\n")
        for path in (remote, local):
            for decode in (load, lambda path: load_audio(path, 16_000)):
                with pytest.raises(BadRow, match="cannot be decoded"):
                    decode(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_list_of_frames_has_the_configured_rate():
    paths = [picture(seed) for seed in range(7)]
    found = load(paths, sampling=FrameSampling(0.5, 3))
    assert np.array_equal(found.frames, np.stack([Image.open(paths[index]) for index in (0, 3, 6)]))
    assert (found.indices, found.fps, found.seconds) == ([0, 3, 6], 0.5, 14)


def test_corruptions_keep_the_frames_sizes_and_times():
    own, other = load(video(0)), load(video(1, 4, (40, 16)))
    still = own.with_images([own.images[0]] * 4)

    def corrupted(one, method):
        random = np.random.default_rng(0)
        (found,) = modalities.corrupt({"video": [one]}, {"video": method}, (0.1, 0.2), random, {"video": [other]})[
            "video"
        ]
        assert found.metadata() == one.metadata() and not np.array_equal(found.frames, one.frames)
        return found.frames

    assert np.array_equal(corrupted(own, "reverse"), own.frames[[3, 2, 1, 0]])
    assert not corrupted(own, "blank").any()
    assert len(np.unique(corrupted(still, "crop"), axis=0)) == 1  # the same part of each
    assert len(np.unique(corrupted(still, "noise"), axis=0)) == 4
    assert np.array_equal(corrupted(own, "other")[-1], other.images[-1].resize((32, 24), Image.Resampling.BILINEAR))


def test_the_reports_copy_plays_the_sampled_frames_for_as_long():
    Path("b.webm").write_bytes(as_webm(load(write_video("a.mp4", numbered(40)), sampling=FrameSampling(1, 32))))
    assert numbers_in(all_frames("b.webm")) == [0, 13, 26, 39]
    assert av.open("b.webm").duration == 4 * av.time_base


def read(row, **options):
    options = ReadOptions("completion", placeholders={"video": "<pad>", "image": "<img>"}, keep_columns=True, **options)
    reader = Reader(options)
    ((_, example, _),) = reader.read(opening.from_rows([row], "rows"))
    return example, reader.used


def test_the_forms_in_which_rows_give_a_video_are_all_one_video_and_are_written_back_as_it():
    path, frames = video(0), [picture(1), picture(2)]
    answer = bot("It falls.")
    for value in (path, frames):
        rows = [
            {"messages": [user("<video>What?"), answer], "videos": [value]},
            {"conversations": [{"from": "human", "value": "<video>What?"}, answer], "videos": [value]},
            {"prompt": "What?", "completion": "It falls.", "video": value},
            {"messages": [user([{"type": "video", "video": value}, {"type": "text", "text": "What?"}]), answer]},
            {"messages": [user("What?", video=value), answer]},
        ]
        for row in rows:
            example, roles = read(row)
            assert example.prompt[0]["content"] == [{"type": "video"}, {"type": "text", "text": "What?"}]
            assert [locating.path_for_logs(file) for file in example.media["video"]] == [value]
            assert read(as_row(example, roles, {"completion": "No."}))[0].media == example.media


def test_a_video_tag_without_a_video_is_refused_unless_it_is_said_to_be_text():
    row = {"prompt": "Is <video> an HTML tag?", "completion": "Yes."}
    assert "set data.columns.videos=null" in str(read(row)[0])
    assert read(row, columns={"videos": None})[0].prompt_text == row["prompt"]


def test_an_inline_gif_is_a_video_and_no_frame():
    content = Path(write_video("a.gif", numbered(5), codec="gif")).read_bytes()
    example, _ = read({"prompt": "?", "completion": "a", "videos": [{"bytes": content, "path": None}]})
    assert numbers_in(load_video(example.media["video"][0]).frames) == [0, 1, 3, 4]


def test_a_rows_own_rate_of_frames_is_not_passed_over():
    row = {"prompt": "?", "completion": "a", "video": [picture(0), picture(1)], "fps": 5}
    with pytest.raises(InputError, match=r"data\.video\.fps, which is 2"):
        read(row)
    assert load_video(read(row, video=FrameSampling(5))[0].media["video"][0]).seconds == 0.4
