import csv
import math
from pathlib import Path

import pytest
from kit import at_step, batches, echo_step, loud, ones, quiet, record, run_script

import evtrain as ev

TABLE = Path("job/metrics.csv")


def job(tracker=None, **options):
    options = {"log_dir": "job", "progress_bar_refresh_rate": 0, "max_epochs": 1, **options}
    return loud(echo_step, subscribers=[tracker or ev.CSVLogger()], **options)


def rows(path=TABLE):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        header, *body = csv.reader(file)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def column(name, path=TABLE):
    return [(int(row["step"]), float(row[name])) for row in rows(path) if row[name]]


def timeless(path=TABLE):
    return [{name: cell for name, cell in row.items() if name != "time"} for row in rows(path)]


def test_fits_and_a_test_share_one_table():
    trainer = job()
    seen = record(trainer, ev.AfterTrainIter)
    trainer.fit(batches(1, -2), batches(5))
    trainer.test(batches(7))
    trainer.fit(batches(1, -2), batches(6), max_epochs=2)
    assert column("train/loss") == [(1, 1), (2, -2), (3, 1), (4, -2)]
    assert column("val/loss") == [(2, 5), (4, 6)]
    assert column("test/loss") == [(2, 7)]
    assert float(rows()[0]["time"]) == pytest.approx(seen[0].time, abs=0.001)
    assert TABLE.read_bytes().startswith(b"step,time,")


def test_names_stay_text_and_apart_and_numbers_stay_numbers():
    risky = ["=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a", "'=1+1", "step", "time"]
    plain = ["précision", 'a,"b"', "two\nlines", "cr\rinside"]
    values = {name: -0.5 - index for index, name in enumerate(risky + plain)}
    for epochs in (1, 2):  # the second reads the names back
        trainer = job(max_epochs=epochs)

        @trainer.hook(ev.AfterTrainIter)
        def log(event, run):
            ev.publish(ev.MetricsLogged(metrics=values | {"nan": math.nan, "inf": math.inf}))

        trainer.fit(ones(1), resume="auto")
    for name, value in values.items():
        assert column(f"'{name}" if name in risky else name) == [(1, value), (2, value)]
    assert column("inf") == [(1, math.inf), (2, math.inf)]
    assert math.isnan(column("nan")[0][1])
    assert TABLE.read_bytes().startswith(b"\xef\xbb\xbfstep,")


def as_excel(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b",,\r\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data,
        lambda data: data + b"1",  # the start of step 10 or more
        lambda data: data + b"2,17.0,1.0,0.",
        as_excel,
    ],
    ids=["clean", "torn step", "torn value", "spreadsheet"],
)
def test_a_resume_leaves_the_table_of_an_unbroken_run(damage):
    data, options = (batches(1, 2, 3, 4, 5), batches(9)), {"val_every_n_steps": 2}
    job(log_dir="whole", **options).fit(*data)
    job(checkpoint=ev.Checkpoint(every_n_steps=1, keep=9), **options).fit(*data)
    TABLE.write_bytes(damage(TABLE.read_bytes()))
    job(**options).fit(*data, resume="job/checkpoints/step-00000002")
    assert timeless() == timeless("whole/metrics.csv")


def test_a_spreadsheets_last_row_needs_no_line_end():
    job().fit(batches(1, 2))
    TABLE.write_bytes(TABLE.read_bytes().replace(b"\n", b"\r\n").rstrip())
    job(max_epochs=2).fit(batches(1, 2), resume="auto")
    assert column("train/loss_epoch") == [(2, 1.5), (4, 1.5)]


def test_a_validation_that_a_resume_repeats_shows_once():
    trainer = job()
    trainer.hook(ev.BeforeVal)(lambda e, run: e.sanity or ev.send(ev.Stop()))
    trainer.fit(ones(2), batches(4, 4))
    TABLE.write_text("step,time,train/loss,val/loss\n1,0,1,\n2,0,1,\n2,0,,8\n")
    job().fit(ones(2), batches(4, 4), resume="auto")
    assert (column("train/loss"), column("val/loss")) == ([(1, 1), (2, 1)], [(2, 4)])


def test_another_trainers_test_keeps_the_rows_and_a_fresh_fit_replaces_them():
    job().fit(batches(1, 2), batches(3))
    job().test(batches(7))
    assert (column("train/loss"), column("test/loss")) == ([(1, 1), (2, 2)], [(0, 7)])
    job(checkpoint=False).fit(batches(4))
    assert column("train/loss") == [(1, 4)]


def test_a_test_without_the_logger_follows_its_fit_and_a_dev_run_spares_it():
    trainer = job(logger=False)
    trainer.fit(batches(1))
    trainer.fit(batches(5), fast_dev_run=True)
    trainer.test(batches(7))
    assert (column("train/loss"), column("test/loss")) == ([(1, 1)], [(1, 7)])


async def test_known_names_are_appended_and_a_failed_write_is_made_up_for():
    trainer, files = job(ev.CSVLogger("out/table.csv")), []
    path = Path("out/table.csv")

    def look():
        files.append(path.stat().st_ino)

    def block():
        path.rename("out/away")
        path.mkdir()

    def unblock():
        path.rmdir()
        Path("out/away").rename(path)

    for step in (2, 3, 4, 5):
        at_step(trainer, step, lambda: ev.send(ev.Pause()))
    actions = iter([look, look, block, unblock])

    @trainer.on(ev.CommandApplied)
    async def paused(event):
        if isinstance(event.command, ev.Pause):
            await trainer.flush()
            next(actions)()
            trainer.send(ev.Resume())

    result = await trainer.afit(batches(*range(7)))
    assert files[0] == files[1]
    assert "IsADirectoryError" in result.subscribers["CSVLogger"].error
    assert column("train/loss", path) == [(n + 1, n) for n in range(7)]


@pytest.mark.parametrize(
    "content",
    [b"name,age\nAda,36\n", b"step;time\n1;2\n", b"step,time,\xe9\n", b"step,time\nx,1\n"],
)
def test_a_file_that_is_not_such_a_table_is_left_alone(content):
    Path("table.csv").write_bytes(content)
    result = quiet(subscribers=[ev.CSVLogger("table.csv")], max_epochs=1).fit(ones(1))
    assert "Cannot add to" in result.subscribers["CSVLogger"].error
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"table.csv": content}


def test_it_needs_a_file_to_write_to():
    result = quiet(subscribers=[ev.CSVLogger()], max_epochs=1).fit(ones(1))
    assert "no folder for metrics.csv" in result.subscribers["CSVLogger"].error
    with pytest.raises(ev.ConfigurationError, match="is a folder"):
        ev.CSVLogger(".")


def test_the_trackers_load_without_torch_or_their_libraries():
    out, _ = run_script("""
        import sys
        sys.modules.update(torch=None, mlflow=None, wandb=None)
        import evtrain as ev
        ev.CSVLogger()
        for tracker in (ev.MLflowLogger, ev.WandbLogger):
            try:
                tracker()
            except ev.ConfigurationError as error:
                print(error)
    """)
    assert "`mlflow` extra" in out
    assert "`wandb` extra" in out
