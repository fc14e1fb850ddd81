import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

import nlpexp
from nlpexp.data.sources import FileText, Hub
from nlpexp.errors import DataError
from nlpexp.experiment.composition import Composer, resolve_config
from nlpexp.experiment.schema import check_data
from nlpexp.utils.files import compressed_write

CELLS = ["café, noir", "007", "NA", 'a "b"']
CSV = 'id,text\n1,"café, noir"\n2,007\n3,NA\n4,"a ""b"""\n'
JSON_LINES = "".join(json.dumps({"id": 1, "text": cell}) + "\n" for cell in CELLS)


def read_cells(name, **options):
    return list(FileText([Path(name)], **options).read_lines())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.tsv", 'id\ttext\n1\tcafé, noir\n2\t007\n3\tNA\n4\ta "b"\n'.encode()),
        ("commas.tsv", CSV.encode()),
        ("excel.tsv", 'id\ttext\n1\t"café, noir"\n2\t007\n3\tNA\n4\t"a ""b"""\n'.encode()),
        ("a.jsonl", JSON_LINES.encode()),
        ("a.json", json.dumps([{"body": cell} for cell in CELLS]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cells_are_read_verbatim(name, content):
    Path(name).write_bytes(content)
    assert read_cells(name) == CELLS


def test_parquet():
    pq.write_table(pa.table({"n": range(5), "body": [*CELLS, None]}), "a [1].parquet")
    assert read_cells("a [1].parquet") == [*CELLS, ""]


def test_only_the_columns_that_are_read_are_converted():
    unconvertible = pa.array([2**62], pa.timestamp("ms"))  # beyond Python's last year
    pq.write_table(pa.table({"when": unconvertible, "text": ["a"]}), "a.parquet")
    assert read_cells("a.parquet") == ["a"]


def test_a_tsv_cell_may_start_with_a_quotation_mark():
    Path("a.tsv").write_text('id\ttext\n1\t"Come in, he said\n2\tplain\n3\t"Yes" she said\n')
    assert read_cells("a.tsv") == ['"Come in, he said', "plain", '"Yes" she said']


def test_column_is_required_without_a_default_name():
    Path("a.csv").write_text("title,body\nhello,world\n")
    assert read_cells("a.csv", column="body") == ["world"]
    with pytest.raises(DataError, match=r"dataset\.column= .* from: title, body"):
        read_cells("a.csv")


def test_a_file_without_a_header_does_not_lose_its_first_row():
    Path("a.csv").write_text("first line\nsecond line\n")
    with pytest.raises(
        DataError, match=r"has no column text.*\nIts first row was taken as a header"
    ):
        read_cells("a.csv")
    assert read_cells("a.csv", column=0) == ["first line", "second line"]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", '"2","x","a, b"\n"1","y","c"\n', 2),
        ("a.csv", '"2";"a, b"\n"1";"c"\n', 1),
        ("a.csv", "2;a, b\n1;c\n", -1),
        ("a.tsv", "pos\ta, b\nneg\tc\n", 1),
        ("a.txt", "id\tbody\n1\ta, b\n2\tc\n", "body"),
        ("a.csv", 'Class Index,Body\n1,"a, b"\n2,c\n', 1),
        ("a.csv", 'text,text\nx,"a, b"\ny,c\n', 1),
        ("pandas.csv", ',0\n0,"a, b"\n1,c\n', "0"),
        ("a.csv", '2023,2024\nx,"a, b"\ny,c\n', "2024"),
        ("a.jsonl", '{"x": "", "y": "a, b"}\n{"x": "", "y": "c"}', 1),
    ],
)
def test_column_by_index_or_name(name, content, column):
    Path(name).write_text(content)
    assert read_cells(name, column=column) == ["a, b", "c"]


@pytest.mark.parametrize("content", ["text\na\n\nb\n", "id,text\n1,a\n\n,\n3,b\n"])
def test_empty_rows_are_predicted_and_not_trained_on(content):
    Path("a.csv").write_text(content)
    assert read_cells("a.csv") == ["a", "", "b"]
    assert "".join(FileText([Path("a.csv")]).read_blocks()) == "a\nb\n"


def write_workbook(path, sheets):
    """Write a minimal .xlsx file from a dict of sheet names to rows."""
    relations = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = links = ""
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, rows) in enumerate(sheets.items(), start=1):
            entries += f'<sheet name="{name}" sheetId="{index}" r:id="r{index}"/>'
            links += f'<Relationship Id="r{index}" Type="{relations}/worksheet" '
            links += f'Target="worksheets/{index}.xml"/>'
            text, number = '<c t="inlineStr"><is><t>{}</t></is></c>', "<c><v>{}</v></c>"
            data = "".join(
                f"<row>{''.join((text if type(c) is str else number).format(c) for c in row)}</row>"
                for row in rows
            )
            content = f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            archive.writestr(f"xl/worksheets/{index}.xml", content)
        book = f'<workbook xmlns:r="{relations}"><sheets>{entries}</sheets></workbook>'
        archive.writestr("xl/workbook.xml", book)
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="r" Type="{relations}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")


def test_workbook():
    rows = [["Reviews"], [], ["id", "Text"], *enumerate(CELLS), [], [9, 1984]]
    write_workbook("a.xlsx", {"notes": [["read me"]], "data": rows})
    assert read_cells("a.xlsx") == [*CELLS, "", "1984"]
    write_workbook("b.xlsx", {"train": rows, "test": rows})
    with pytest.raises(DataError, match=r"several sheets.*train, test"):
        read_cells("b.xlsx")


def test_zstd_round_trip():
    with compressed_write(Path("a.csv.zst")) as file:
        file.write(CSV.encode())
    assert zstd.decompress(Path("a.csv.zst").read_bytes()) == CSV.encode()
    assert read_cells("a.csv.zst") == CELLS


@pytest.mark.parametrize("line_count", [2, 100_000])
def test_invalid_bytes_are_reported_with_their_line(line_count):
    Path("a.txt").write_bytes(b"fine\r\n" * line_count + b"cut \xed\xa0\xbd here\n")
    with pytest.raises(DataError, match=rf"line {line_count + 1} has the bytes \\xed\\xa0\\xbd\."):
        read_cells("a.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("comma.csv", "id,text\n1,fine\n2,not, quoted\n"),
        ("first_row.csv", "id,text\n1,not, quoted\n2,fine\n"),
        ("cut.jsonl", '{"text": "a"}\n{"text": "b'),
        ("numbers.jsonl", '{"text": 1}\n'),
        ("not.parquet", "hello"),
        ("not.xlsx", "hello"),
        ("not.txt.zst", "hello"),
    ],
)
def test_a_malformed_table_is_refused(name, content):
    Path(name).write_text(content)
    with pytest.raises(DataError, match=name):
        read_cells(name)


def test_hub_data_equals_the_same_text_in_files(train, corpus):
    Path("owner/set").mkdir(parents=True)
    for split, hub_split in {"train": "train", "valid": "validation", "test": "test"}.items():
        lines = (corpus / f"{split}.txt").read_text().splitlines()
        pq.write_table(pa.table({"sentence": lines}), f"owner/set/{hub_split}.parquet")
    run = nlpexp.train("dataset=hub", "dataset.id=owner/set", "trainer.max_steps=2", quiet=True)
    assert run.metrics["data"] == train("trainer.max_steps=2").metrics["data"]


def test_a_hub_split_with_hidden_labels_is_skipped(cli):
    Path("owner/set").mkdir(parents=True)
    for split, labels in {"train": [0, 1], "validation": [-1, 1], "test": [-1, -1]}.items():
        table = pa.table({"sentence": [f"a {split}", f"b {split}"], "label": labels})
        pq.write_table(table, f"owner/set/{split}.parquet")
    status, out, err = cli(
        "inspect", "model=lstm_classifier", "dataset=hub", "dataset.id=owner/set"
    )
    assert status == 0
    assert "Skipping owner/set (test): its labels are hidden" in out + err
    assert "train 2, valid 2." in out + err
    assert Hub(id="owner/set").texts(None).keys() == {"train", "valid", "test"}  # as running text


def test_a_hub_split_can_be_disabled():
    def check_dataset(*overrides):
        composed = Composer().compose(["dataset=hub", "dataset.id=owner/set", *overrides])
        return check_data(resolve_config(composed))[1]

    Path("owner/set").mkdir(parents=True)
    for split in ("train", "validation", "test"):
        pq.write_table(pa.table({"text": [split]}), f"owner/set/{split}.parquet")
    assert check_dataset("dataset.test=null").texts(None).keys() == {"train", "valid"}
    assert check_dataset("dataset.valid=null").texts(None).keys() == {"train", "test"}
    assert not {"valid", "test"} & check_dataset().model_dump(exclude_unset=True).keys()


def test_a_hub_data_set_with_a_loading_script():
    Path("owner/set").mkdir(parents=True)
    Path("owner/set/set.py").touch()
    with pytest.raises(DataError, match=r"loading script.*revision=refs/convert/parquet"):
        Hub(id="owner/set").texts(None)


def test_a_missing_hub_data_set(cli):
    status, _, err = cli("train", "dataset=hub", "dataset.id=nobody/nothing")
    assert status == 1
    assert "Cannot read nobody/nothing" in err
