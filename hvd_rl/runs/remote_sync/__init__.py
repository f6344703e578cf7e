"""Keeps the mirror, a copy of the run at `checkpoint.mirror` that outlives its machines.

A job does four things with it, in this order. `sync.py` has the job's calls.

1. It reads what the mirror holds (`contents.py`), and brings each host's folder up to it (`restoring.py`).
2. It claims the mirror by writing its id in `mirror.json`. There is no lock: the later of two jobs takes the mirror
   over, and the earlier notices before it next writes.
3. It sends its checkpoints while it trains. `uploading.py` decides when and what, and `writer.py` has the order of
   the writes: the files first, and their manifest last.
4. At its end it sends the summary, and waits until all has arrived. Only then may the run count as done
   (`held_back.py`).

`layout.py` has the names of the files.
"""
