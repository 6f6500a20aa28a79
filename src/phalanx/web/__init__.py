"""The dashboard: routes over the same functions as the command line's, and the pages that call them."""
