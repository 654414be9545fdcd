import hashlib
import io
import pathlib
import sys
import tarfile

parts, folder, expected = sys.argv[1:]
data = b"".join(part.read_bytes() for part in sorted(pathlib.Path(parts).glob("part-*")))
digest = "sha256:" + hashlib.sha256(data).hexdigest()
if digest != expected:
    sys.exit(f"The job's ConfigMaps hold code with the digest {digest}, not {expected}.")
with tarfile.open(fileobj=io.BytesIO(data)) as archive:
    archive.extraction_filter = getattr(tarfile, "data_filter", None)
    archive.extractall(folder)
