"""The readers of file formats. They know neither tasks nor data sets."""
