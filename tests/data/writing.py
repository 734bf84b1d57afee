"""Writing rows as other programs do."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet

FORMATS = ["json", "jsonl", "csv", "tsv", "parquet", "json.gz", "jsonl.gz", "csv.gz", "parquet.gz"]


def csv_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet_bytes(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), content)
    return content.getvalue()


def write(path, rows):
    content = {
        ".json": lambda: json.dumps(rows, indent=1, ensure_ascii=False).encode(),
        ".jsonl": lambda: "".join(json.dumps(row) + "\n" for row in rows).encode(),
        ".csv": lambda: csv_text(rows).encode(),
        ".tsv": lambda: csv_text(rows, delimiter="\t").encode(),
        ".parquet": lambda: parquet_bytes(rows),
    }[path.suffixes[0]]()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)
