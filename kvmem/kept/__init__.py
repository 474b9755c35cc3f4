"""Pages that outlive the process that maps them.

Each page is exported as a file descriptor, which a *keeper* in another process holds. A *journal* in shared memory says
where each is mapped. A successor gets both from the keeper, and maps the pages that it wants at the same places.
"""
