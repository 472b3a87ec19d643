package state

import (
	"encoding/json"
	"fmt"
	"maps"

	"weir/cmd/internal/text"
)

// Records is one table of a Store. T is a struct, whose JSON names are part of
// the file's format.
type Records[T any] struct {
	store *Store
	name  string
}

// Table returns the table called name. One that was never written is empty.
func Table[T any](s *Store, name string) Records[T] { return Records[T]{s, name} }

// All returns every record by its key.
func (r Records[T]) All() (map[string]T, error) {
	d, err := r.store.read()
	if err != nil {
		return nil, err
	}
	table, err := d.tables.child(r.name)
	if err != nil {
		return nil, r.store.damaged(err)
	}
	all := make(map[string]T, len(table))
	for key := range table {
		if all[key], _, err = r.decode(table, key); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// Damaged is the error for a record that decodes but makes no sense.
func (r Records[T]) Damaged(key string, cause error) error {
	return r.store.damaged(fmt.Errorf("%s in %s: %w", text.Quote(key), r.name, cause))
}

// decode also returns all of the record's fields, known or not.
func (r Records[T]) decode(table object, key string) (record T, fields object, err error) {
	if fields, err = table.child(key); err == nil && len(fields) > 0 {
		err = json.Unmarshal(table[key], &record)
	}
	if err != nil {
		return record, nil, r.Damaged(key, err)
	}
	return record, fields, nil
}

// Put saves a record. If it returns nil, the record is on the disk.
func (r Records[T]) Put(key string, record T) error {
	return r.update(func(table object) error {
		old, fields, err := r.decode(table, key)
		if err != nil {
			return err
		}
		known, err := fieldsOf(old)
		if err != nil {
			return err
		}
		for name := range known {
			delete(fields, name)
		}
		if known, err = fieldsOf(record); err != nil {
			return err
		}
		maps.Copy(fields, known)
		return table.setChild(key, fields)
	})
}

func fieldsOf[T any](record T) (fields object, err error) {
	raw, err := json.Marshal(record)
	if err == nil {
		err = json.Unmarshal(raw, &fields)
	}
	return fields, err
}

// Delete removes records, all or none.
func (r Records[T]) Delete(keys ...string) error {
	return r.update(func(table object) error {
		for _, key := range keys {
			delete(table, key)
		}
		return nil
	})
}

func (r Records[T]) update(change func(table object) error) error {
	return r.store.update(func(tables object) error {
		table, err := tables.child(r.name)
		if err != nil {
			return r.store.damaged(err)
		}
		if err := change(table); err != nil {
			return err
		}
		return tables.setChild(r.name, table)
	})
}
