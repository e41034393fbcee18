"""Looking for what `forget` may have left of a reader, with none of its code."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.hashing import hash_text, key_of
from support import bigfair


def forget(users, *places, status=0):
    table = Path(places[0]).parent / "erase.csv"
    table.write_text("".join(f"{line}\n" for line in ["user_id", *users]))
    return bigfair("forget", *places, "--users", table, status=status)


def files_that_name(user, folder):
    """By the id or a hash of it, in their bytes, or decompressed in any column."""
    word = re.compile(rf"(?<![A-Za-z0-9]){re.escape(user)}(?![A-Za-z0-9])")
    hashes = [key_of(user), int(hash_text(pa.array([user]))[0])]

    def names(file):
        content = file.read_bytes()
        if any(each.to_bytes(8, "little") in content for each in hashes):
            return True
        if ".parquet" not in file.name:
            return file.suffix != ".safetensors" and word.search(content.decode(errors="replace"))
        # A short id turns up in compressed bytes by chance.
        if len(user) > 6 and user.encode() in content:
            return True
        rows = str(pq.ParquetFile(file).read().select(_texts_of(file)).to_pylist())
        return word.search(rows)

    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return sorted(str(file.relative_to(folder)) for file in files if names(file))


def _texts_of(file):
    return [field.name for field in pq.read_schema(file) if field.type == pa.string()]
