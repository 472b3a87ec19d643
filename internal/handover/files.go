package handover

// Files is the descriptors that go with a JSON message.
type Files []int

// File names one of a message's Files, counting from 1. Zero is none.
type File int

// Add appends a descriptor, which stays the caller's.
func (f *Files) Add(fd int) File {
	*f = append(*f, fd)
	return File(len(*f))
}

// FD returns -1, which every system call refuses, if there is no such file.
func (f *Files) FD(file File) int {
	if file < 1 || int(file) > len(*f) {
		return -1
	}
	return (*f)[file-1]
}
