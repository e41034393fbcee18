"""What was found, as findings, tables and charts, for a terminal, a page, CSV and LaTeX."""
