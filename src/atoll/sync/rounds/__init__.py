"""Steps that do not wait for every island: a referee hands out tasks, and says which results make up each step."""
