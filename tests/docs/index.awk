# Reads Markdown pages, and writes each C++ block to FOLDER/PAGE.HEADING.inc; a heading's later blocks end in .2.inc and
# so on, and those under the title are PAGE.inc. Prints a line for each: "snippet PATH NAME", "anchor PATH HEADING" and
# "link PATH TARGET".
FNR == 1 {
  page = FILENAME
  gsub(/^.*\/|\.md$/, "", page)
}

/^```/ {
  is_code = !is_code
  if (out != "") close(out)
  out = ""
  if (/^```(cpp|c\+\+|cuda)/) {
    name = stem (++blocks[stem] > 1 ? "." blocks[stem] : "") ".inc"
    out = folder "/" name
    print "snippet", FILENAME, name
    printf("#line %d \"%s\"\n", FNR + 1, FILENAME) > out
  }
  next
}

is_code {
  if (out != "") print > out
  next
}

/^#+ / {
  anchor = tolower($0)  # as GitHub makes it
  gsub(/^#+ |[^a-z0-9_ -]/, "", anchor)
  gsub(/ /, "-", anchor)
  stem = /^# / ? page : page "." anchor
  print "anchor", FILENAME, anchor
}

{
  gsub(/`[^`]*`/, "")
  for (rest = $0; match(rest, /\]\([^)]+\)/); rest = substr(rest, RSTART + RLENGTH))
    print "link", FILENAME, substr(rest, RSTART + 2, RLENGTH - 3)
}
