# Shows Doxygen the headers' plain comments as documentation.

# A ruler between sections describes no declaration.
s|^/\* ----.*\*/$||
# In a comment, an asterisk between two names is a product, not emphasis.
/\/\*|^ *\* /s|([[:alnum:])])\*([[:alnum:](])|\1·\2|g
# The first comment describes the file, one after code describes that code, and any other what follows.
1s|^/\* |/** @file\n * |
/^#(endif|else)/!s|^([^/]*[^ /] +)/\* |\1/**< |
s|^( *)/\* |\1/** |
