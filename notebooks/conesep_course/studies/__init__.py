"""The experiments of lessons 05 and 08: their variants and plans, the published tables, and the paper's claims."""
