"""Steps that do not wait for every island: a scheduler assigns tasks, and says which results make up each step."""
