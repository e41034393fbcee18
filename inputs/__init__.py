"""Users' own files, as programs and people save them."""
