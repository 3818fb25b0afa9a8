"""One file for each wire API. They read SDK objects and JSON alike, and import no SDK."""
